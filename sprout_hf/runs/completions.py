"""What a GRPO run shows of its completions: the best and worst of a group, and a warning of tied rewards."""

from __future__ import annotations

import json
import logging
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, cast

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.errors import as_sprout_error
from sprout_hf.runs.callback import RunCallback, RunContext
from sprout_hf.storage import Json, append_jsonl, write_text

if TYPE_CHECKING:  # a run of another method should not wait for the import of TRL's GRPO
    from sprout_hf.trainers.grpo import SproutGRPOTrainer
    from sprout_hf.trainers.rollouts import Group

logger = logging.getLogger(__name__)

COMPLETIONS_FILE = "completions.jsonl"
_WATCHED_GROUPS = 20  # GRPO warns of tied rewards if nearly all of this many recent groups tie
_NEARLY_ALL = 0.9


def describe_ties(groups: list[Group]) -> str | None:
    """Return a warning if the rewards are tied within nearly all of the groups, and otherwise None."""
    tied = [group for group in groups if group.tied]
    if not groups or len(tied) < _NEARLY_ALL * len(groups):
        return None
    rewards = {group.scored[0][0] if group.scored else None for group in tied}
    value = f", always {rewards.pop()}" if len(rewards) == 1 else ""
    return (
        f"in {len(tied)} of {len(groups)} groups all completions got the same reward{value}, and such a group teaches "
        "nothing. Unless the task is solved, give partial credit, raise --num_generations or --temperature, or start "
        "with SFT"
    )


class CompletionsCallback(RunCallback):
    """Makes a GRPO run log its completions."""

    def trainer_callbacks(self, run: RunContext) -> list[TrainerCallback]:
        return [CompletionsFile(cast("SproutGRPOTrainer", run.trainer), run.args.folder)]


class CompletionsFile(TrainerCallback):
    """Writes the best and worst completion of one group at each logged GRPO step, and warns of tied rewards."""

    def __init__(self, trainer: SproutGRPOTrainer, folder: Path) -> None:
        self.trainer, self.path = trainer, folder / COMPLETIONS_FILE
        self._recent: deque[Group] = deque(maxlen=_WATCHED_GROUPS)
        self._warned = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Drop the lines of steps after the resumed checkpoint, and a last line that a kill cut short."""
        with as_sprout_error(f"cannot read {self.path}"):
            lines = self.path.read_text("utf-8", "replace").split("\n")[:-1] if self.path.exists() else []
            kept = [line for line in lines if json.loads(line)["step"] <= state.global_step]
        write_text(self.path, "".join(f"{line}\n" for line in kept))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        groups = self.trainer.groups
        self._recent += groups
        enough = len(self._recent) == _WATCHED_GROUPS or state.global_step >= state.max_steps
        if enough and not self._warned:
            ties = describe_ties(list(self._recent))
            if ties:
                logger.warning("Warning: by step %d, %s.", state.global_step, ties)
                self._warned = True
        scored = [group for group in groups if group.scored]
        if control.should_log and scored:
            group = next((group for group in scored if not group.tied), scored[0])
            line: Json = {"step": state.global_step, "prompt": group.prompt}
            for side, (reward, text) in (("best", group.scored[0]), ("worst", group.scored[-1])):
                line[side] = {"reward": reward, "completion": text}
            append_jsonl(self.path, line, ensure_ascii=False)
