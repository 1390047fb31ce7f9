"""Shorten a long prompt to a task's `max_prompt_tokens`, in training and in every command that answers one."""

import re

from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.rows import Row
from sprout_hf.tokenization.sequences import RowTokenizer

_GAP = " [...] "
_SHORTEST_CELL = 40  # characters


def shortened(row: Row, task: Task, row_tokenizer: RowTokenizer) -> Row:
    """Cut the middle out of the longest cells of the last message until the prompt fits.

    Return `row` itself if it fits already, or if its other turns are so long that no cut can make it fit.
    """
    *earlier, last = row["prompt"]
    if not task.max_prompt_tokens or last["role"] != "user":
        return row
    parts, short = names_and_cells(last["content"], task), row
    while True:
        excess = len(row_tokenizer.text(row_tokenizer.chat.prompt(short["prompt"], row))) - task.max_prompt_tokens
        if excess <= 0:
            return short
        longest = max(range(0, len(parts), 2), key=lambda index: len(parts[index]))
        cell = parts[longest]
        if len(cell) <= _SHORTEST_CELL:
            return row
        # A cell loses at most half at a time, so that two long ones share the cut.
        share = min(0.5, excess / len(row_tokenizer.text(cell)))
        kept = (round(len(cell) * (1 - share)) - len(_GAP) - 1) // 2
        parts[longest] = cell[:kept] + _GAP + cell[-kept:]
        short = row | {"prompt": [*earlier, last | {"content": "".join(parts)}]}


def names_and_cells(message: str, task: Task) -> list[str]:
    """Split a message of several columns before and after each `Name: `. The cells have the even indices."""
    names = [re.escape(name.strip()) for name in task.columns.get("prompt", "").split("+")]
    return re.split(f"(?m)(^(?:{'|'.join(names)}): )", message) if len(names) > 1 else [message]
