"""Shorten the long prompts of a run's rows, or else suggest doing so."""

import json
from collections.abc import Iterable, Iterator

from sprout_hf.data.conversion import sample_rows
from sprout_hf.data.opening import OpenData
from sprout_hf.data.records import SourcedRow
from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.learning import are_rewrites
from sprout_hf.tasks.definition.shortening import shortened
from sprout_hf.tasks.definition.stated import REWRITES_ARE_NOT_CUT
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.runs.held_out import WHOLE_PROMPT
from sprout_hf.tokenization.rows import Note, UnusableRecord, answer_of
from sprout_hf.tokenization.sequences import RowTokenizer

_ROOM_FOR_THE_ANSWER = 256  # tokens


def with_short_prompts(
    items: Iterable[SourcedRow], data: OpenData, given: Task, inherited: Task, row_tokenizer: RowTokenizer
) -> Iterator[SourcedRow]:
    """Cut the rows' prompts to the `max_prompt_tokens` that the user has `given`, or else to the starting model's."""
    limit = given.max_prompt_tokens or inherited.max_prompt_tokens
    if limit and are_rewrites(sample_rows(data)):
        if given.max_prompt_tokens:
            raise SproutError(REWRITES_ARE_NOT_CUT)
        limit = None
    task = Task(columns=given.columns or inherited.columns, max_prompt_tokens=limit)
    note = Note(f"the middle of its longest cell is cut out, to fit --max_prompt_tokens {limit}")
    for split, record, row in items:
        try:
            short = shortened(row, task, row_tokenizer) if "prompt" in row else row
        except UnusableRecord:  # the chat template refuses it, which is reported when it is tokenized
            short = row
        if short is not row:
            data.account.notes.add(record.file, record.line, [note])
            short = short | {WHOLE_PROMPT: json.dumps(row["prompt"])}
        yield SourcedRow(split, record, short)


def advice_on_long_rows(data: OpenData, row_limit: int) -> str | None:
    """Return how to keep the rows that were dropped for their length, if it is their inputs that are long."""
    if not any(counts.reasons["over_context"] for counts in data.account.counts.values()):
        return None
    rows = [row for row in sample_rows(data) if "prompt" in row]
    longest_input = max((len(row["prompt"][-1]["content"]) for row in rows), default=0)
    if longest_input <= max((len(answer_of(row) or "") for row in rows), default=0) or are_rewrites(rows):
        return None
    tokens = row_limit - min(row_limit // 4, _ROOM_FOR_THE_ANSWER)
    return f"to keep the long rows, pass --max_prompt_tokens {tokens} or less, which cuts out the middle of an input"
