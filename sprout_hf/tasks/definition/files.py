"""Save a model's task beside its weights, and load it from a folder or the Hub."""

from dataclasses import asdict
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.names import RUN_FILE, TASK_FILE, load_record, locate
from sprout_hf.storage import write_json
from sprout_hf.tasks.definition.task import Task

_GREEDY = {"do_sample": False, **dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])}


def load_task(model: str | Path) -> Task:
    """Return the task in the model's `task.json`, or else in its run's record. Without one, it writes free text."""
    content = load_record(model, TASK_FILE) or load_record(model, RUN_FILE).get("task")
    with as_sprout_error(f"cannot read the task of {model}"):
        return Task.from_json(content or {})


def run_folder(model: str | Path) -> Path:
    """Return the folder that would hold a model's rows and their fingerprints. A checkpoint has those of its run."""
    folder = Path(locate(model))
    return folder.parent if folder.name.startswith("checkpoint-") else folder


def save_task(task: Task, folder: Path) -> None:
    """Write `task.json` into a saved model, and make it decode greedily if a prompt has one right answer."""
    write_json(folder / TASK_FILE, asdict(task))
    if task.has_one_answer and (folder / GENERATION_CONFIG_NAME).exists():
        config = GenerationConfig.from_pretrained(folder)
        config.update(**_GREEDY)
        config.save_pretrained(folder)
