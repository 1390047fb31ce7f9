"""The interface by which other parts join a run, to add to its record, its saved files and its summary."""

from dataclasses import dataclass
from pathlib import Path

from transformers import TrainerCallback

from sprout_hf.runs.examples import Examples
from sprout_hf.storage import Json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import RecipeConfig


@dataclass(frozen=True)
class RunContext:
    """What a run trains, and on what."""

    args: RecipeConfig
    trainer: SproutTrainer
    examples: Examples
    base: str | None  # the model that the run starts from, or None if it pretrains a new one


class RunCallback:
    """Joins a `Run`, which calls these methods in the order in which they stand here.

    All but the first are called on the main process only. `record` is the content of `run.json`. A run that had already
    finished calls only the first two.
    """

    def prepare_trainer(self, run: RunContext) -> None:
        """Change how the trainer trains, on every rank."""

    def describe(self, run: RunContext) -> Json:
        """Return entries for the record. A resume asks again, and the new entries replace the saved ones."""
        return {}

    def on_begin(self, run: RunContext, record: Json) -> None:
        """The record is written, and the run is about to start or to resume."""

    def trainer_callbacks(self, run: RunContext) -> list[TrainerCallback]:
        """Return callbacks for the trainer's own events, such as the end of a step."""
        return []

    def on_save(self, run: RunContext, record: Json, folder: Path) -> None:
        """Add files to a checkpoint or to the final model in `folder`, before it counts as complete."""

    def on_final_save(self, run: RunContext, record: Json, folder: Path) -> None:
        """Add files to the final model alone, before it is moved from `folder` into the run's folder."""

    def on_end(self, run: RunContext, record: Json) -> None:
        """The final model is saved in the run's folder, and has not been uploaded yet."""
