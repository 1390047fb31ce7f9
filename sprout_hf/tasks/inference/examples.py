"""Read labelled rows as few-shot examples for a teacher, and learn the labels or the schema from them."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sprout_hf.data.opening import open_data
from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.field_stats import FieldStats
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.reading import given_task, read_rows
from sprout_hf.tasks.definition.stated import StatedTask, TaskDataOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.rows import Message, Row, message
from sprout_hf.utils.in_memory import NameOrData

DEFAULT_EXAMPLES = 100
_LABEL_WORDS = 5  # a longer answer that occurs only once is taken for free text
_REPEATED_SHARE = 0.1  # short answers are labels if this share of them repeats an earlier one


@dataclass(frozen=True)
class FewShotExamples:
    """The task that labelled rows show, and the turns in which some of them go before each prompt."""

    task: Task
    turns: list[Message]
    summary: str


def read_examples(
    name: NameOrData,
    options: TaskDataOptions,
    task: Task,
    most: int | None,
    constrain: bool | None,
    asks_for_a_story: Callable[[str], bool] | None,
) -> FewShotExamples:
    """Read the file `name`. All rows give the labels or the schema, and at most `most` of them go into the prompt.

    `task` is the teacher's own, and `constrain` is None unless the user has passed that flag.
    """
    stated = StatedTask(options)
    data = open_data([name], "supervised", options, splits=["train"])
    stated.tags = find_tags(data, options.tags, task)
    rows = [row for row in read_rows(data, stated, "train") if reference_of(row)]
    given = Task.from_json(given_task(data, stated))
    learnt = learn_task(rows.__iter__, given, task, trains_on_answers=True, asks_for_a_story=asks_for_a_story) or task
    if learnt.kind in ("text", "labels") and not learnt.constrained and _are_labels(str(name), rows, constrain):
        learnt = replace(
            learnt, kind="labels", labels=sorted({str(reference_of(row)) for row in rows}), constrained=True
        )
    if learnt.kind != "tool_calls":  # the examples are shown without their reasoning
        learnt = replace(learnt, has_preamble=task.has_preamble)
    shown = _choose(rows, most or max(DEFAULT_EXAMPLES, len(learnt.labels)), by_answer=learnt.kind == "labels")
    turns = [
        turn
        for row in shown
        for turn in (*row["prompt"], message("assistant", str(reference_of(row))))
        if turn["role"] != "system"
    ]
    kinds = {"labels": f"one of {len(learnt.labels):,} labels", "json": "JSON", "tool_calls": "a tool call"}
    kinds["tags"] = "a set of tags"
    answer = kinds[learnt.kind] if learnt.constrained and constrain is not False else "not constrained"
    return FewShotExamples(
        learnt, turns, f"Each prompt has {len(shown):,} of the {len(rows):,} examples, and the answer is {answer}."
    )


def _are_labels(name: str, rows: Sequence[Row], constrain: bool | None) -> bool:
    """Return whether the answers are labels. A teacher may get one row of each, so snake_case counts as a sign too."""
    stats = FieldStats()
    for row in rows:
        stats.add(reference_of(row), row["prompt"][-1]["content"])
    answers = stats.strings
    if constrain is not None:
        return constrain
    if stats.mostly_copied or any(len(answer.split()) > _LABEL_WORDS for answer in answers):
        return False
    with_underscores = sum("_" in label for label in answers)
    if len(answers) > (1 - _REPEATED_SHARE) * answers.total() and 2 * with_underscores < len(answers):
        raise SproutError(
            f"the answers in {name} are short but hardly repeat; "
            "pass --constrain true if they are the only labels, or else --constrain false"
        )
    return True


def _choose(rows: Sequence[Row], count: int, by_answer: bool) -> list[Row]:
    """Draw `count` rows, in a seeded order. With `by_answer`, every answer has a row before any has a second."""
    rng, seen = random.Random(0), Counter[str | None]()

    def earlier_rows_with_its_answer(row: Row) -> int:
        seen[reference_of(row)] += by_answer
        return seen[reference_of(row)]

    chosen = sorted(rng.sample(rows, len(rows)), key=earlier_rows_with_its_answer)[:count]
    return rng.sample(chosen, len(chosen))
