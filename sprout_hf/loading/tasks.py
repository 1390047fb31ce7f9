"""Save a model's task beside its weights, and load it from a folder or the Hub."""

from dataclasses import asdict
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from sprout_hf.data.task import Task
from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.names import has_file, locate
from sprout_hf.storage import read_json, write_json

TASK_FILE, RUN_FILE = "task.json", "run.json"
_GREEDY = {"do_sample": False, **dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])}


def load_task(model: str | Path) -> Task:
    """Return the task in the model's `task.json`, or else in its run's record. Without one, it writes free text."""
    location = locate(model)
    for name in (TASK_FILE, RUN_FILE):
        if has_file(location, name):
            with as_sprout_error(f"cannot read the {name} of {model}"):
                content = read_json(Path(str(cached_file(location, name))))
                if "format_version" in content:  # another program may have a file of the same name
                    return Task.from_json(content if name == TASK_FILE else content.get("task") or {})
    return Task()


def save_task(task: Task, folder: Path) -> None:
    """Write `task.json` into a saved model, and make it decode greedily if a prompt has one right answer."""
    write_json(folder / TASK_FILE, asdict(task))
    if task.has_one_answer and (folder / GENERATION_CONFIG_NAME).exists():
        config = GenerationConfig.from_pretrained(folder)
        config.update(**_GREEDY)
        config.save_pretrained(folder)
