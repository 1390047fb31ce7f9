"""`sprout_hf.export`, which does what `sprout export` does."""

from pathlib import Path

from sprout_hf.api.keywords import build_settings
from sprout_hf.api.messages import python_call
from sprout_hf.loading.configs import load_config
from sprout_hf.stories.layout import STORY_LAYOUT, writes_stories
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.runs.trained_rows import load_training_sample
from sprout_hf.tasks.serving.export import ExportOptions, export_model
from sprout_hf.tasks.serving.request import layout_of


def export(model: str | Path, out: str | Path, *, progress: bool = True, **settings: object) -> Path:
    """Merge any adapter, write the model in a form that other programs load, and return `out`.

    Args:
        model: A folder, a Hub id or an adapter.
        out: A new folder, or a new .gguf file.
        progress: Show progress bars, and the messages of `sprout export`.
        **settings: The flags of `sprout export`, such as `format` or `outtype`. `prompts` may be rows in memory.

    Example:
        >>> export("runs/tickets", "tickets.gguf", outtype="auto")
    """
    with python_call(progress, keywords={}):
        (options,) = build_settings("export", [ExportOptions], settings)
        path = Path(out).expanduser()
        export_with(str(model), path, options)
        return path


def export_with(name: str, out: Path, options: ExportOptions) -> None:
    task = load_task(name)
    is_for_stories = writes_stories(task, load_config(name))
    layout = STORY_LAYOUT if is_for_stories else layout_of(task, load_training_sample(name))
    export_model(name, out, options, task, layout)
