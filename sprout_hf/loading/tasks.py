"""Save a model's task beside its weights, and load it from a folder or the Hub."""

from dataclasses import asdict
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from sprout_hf.data.task import Task
from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.names import has_file, locate
from sprout_hf.storage import Json, read_json, write_json

TASK_FILE, RUN_FILE, TRAINED_FILE = "task.json", "run.json", "trained-rows.npy"
_GREEDY = {"do_sample": False, **dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])}


def load_record(model: str | Path, name: str) -> Json:
    """Return the package's JSON file `name` of a model, or {} if it has none."""
    if not has_file(location := locate(model), name):
        return {}
    with as_sprout_error(f"cannot read the {name} of {model}"):
        content = read_json(Path(str(cached_file(location, name))))
        return content if "format_version" in content else {}  # another program may have a file of the same name


def load_task(model: str | Path) -> Task:
    """Return the task in the model's `task.json`, or else in its run's record. Without one, it writes free text."""
    content = load_record(model, TASK_FILE) or load_record(model, RUN_FILE).get("task")
    with as_sprout_error(f"cannot read the task of {model}"):
        return Task.from_json(content or {})


def trained_rows_file(model: str | Path) -> Path:
    """Return where the fingerprints of a model's training rows would be. A checkpoint has those of its run."""
    folder = Path(locate(model))
    return (folder.parent if folder.name.startswith("checkpoint-") else folder) / TRAINED_FILE


def save_task(task: Task, folder: Path) -> None:
    """Write `task.json` into a saved model, and make it decode greedily if a prompt has one right answer."""
    write_json(folder / TASK_FILE, asdict(task))
    if task.has_one_answer and (folder / GENERATION_CONFIG_NAME).exists():
        config = GenerationConfig.from_pretrained(folder)
        config.update(**_GREEDY)
        config.save_pretrained(folder)
