"""Which models write stories, and the fields that an exported one asks its user for."""

from transformers import PreTrainedConfig

from sprout_hf.stories.instructions import format_instruction
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.serving.request import Input, PromptLayout, slot
from sprout_hf.tokenization.rows import message

STORY_LAYOUT = PromptLayout(
    inputs=[Input("Words", "cat, river, brave"), Input("Summary")],
    messages=[message("user", format_instruction({"words": slot(0), "summary": slot(1)}))],
    action="Write a story",
)


def writes_stories(task: Task, config: PreTrainedConfig) -> bool:
    """Return whether a model takes story instructions. A Sprout model without a task of its own does."""
    return bool(task.request) or (task == Task() and config.model_type == "sprout")
