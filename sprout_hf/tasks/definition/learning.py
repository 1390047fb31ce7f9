"""Learn a model's task from its training rows, with the strictest grammar that allows all that it was taught."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice, product
from statistics import fmean, median
from typing import cast

from sprout_hf.assets import EXAMPLE_REQUEST
from sprout_hf.data.formats import ANSWERS
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import AnswerKind, could_be_a_label, is_brief
from sprout_hf.tasks.definition.field_stats import FieldStats, has_contact_details
from sprout_hf.tasks.definition.schemas import SPACINGS, Spacing, acceptor, unenforced, without_keyword
from sprout_hf.tasks.definition.tags import schema_with_tags
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas, arguments_grammar, merged_tools
from sprout_hf.tasks.definition.words import find_words, share_in
from sprout_hf.tasks.scoring.edits import are_edits, inputs_of
from sprout_hf.tokenization.chat import calls_of, reasoning_of
from sprout_hf.tokenization.rows import Message, Row, answer_of, as_json, is_trained, strip_reasoning
from sprout_hf.utils.display import counted

ReadRows = Callable[[], Iterator[Row]]  # reads the training rows, each time that it is called


_COMPARED_ROWS, _COMPARED_LABELS = 1000, 20  # so many tell whether answers are taken from their prompts
_COPIED_SHARE = 0.9  # a real label also appears in many of its prompts, but not in this share of them
_QUOTED_LENGTH, _SHOWN_REMARKS = 100, 3


def learn_task(
    rows: ReadRows,
    stated: Task,
    inherited: Task,
    trains_on_answers: bool,
    notes: list[str] | None = None,
    asks_for_a_story: Callable[[str], bool] | None = None,
) -> Task | None:
    """Return the task of the training `rows`, or None if there are none.

    Args:
        rows: Conversations in TRL's format.
        stated: What the user has stated, the rows' tags, and the tools that the run leaves out of its prompts.
        inherited: The task of the model that training starts from. The new grammar allows all that its own did.
        trains_on_answers: Whether the method teaches the model to write the answers, which GRPO does not.
        notes: Gets a sentence for each way in which the grammar is off, or looser than the rows.
        asks_for_a_story: Says whether a user's message asks for a story. Without it, none does.
    """
    notes = [] if notes is None else notes
    shared, counts = dict[str, object](), Counter[str]()

    def rows_with_defaults() -> Iterator[Row]:
        return map(inherited.with_defaults, rows())

    def distinct_answers() -> Iterator[str]:
        """Also fill in `shared` and `counts`, so that a large file of free text is read only once."""
        seen = set()  # a row that repeats does not make its answer a label
        for row in rows_with_defaults():
            turns = row["prompt"]
            given = {
                "tools": row.get("tools"),
                "chat_template_kwargs": row.get("chat_template_kwargs"),
                "system": turns[0]["content"] if turns[0]["role"] == "system" else None,
            }
            for name, value in given.items():
                shared[name] = value if shared.get(name, value) == value else None
            counts["rows"] += 1
            if asks_for_a_story and asks_for_a_story(turns[-1]["content"]):
                counts["stories"] += 1
            counts["dialogues"] += any(turn["role"] == "assistant" for turn in turns)
            counts["calls"] += any("tool_calls" in turn for turn in _trained_turns(row))
            answer = answer_of(row)
            if not answer:
                continue
            key = hash((str(turns), answer))
            if key not in seen:
                seen.add(key)
                counts["answers"] += 1
                counts["known labels"] += answer in inherited.labels
                counts["long answers"] += not could_be_a_label(answer)
                counts["brief answers"] += is_brief(answer)
                yield answer

    kind = AnswerKind.of(distinct_answers())
    if not counts:
        return None
    are_brief = counts["answers"] > 0 and counts["brief answers"] == counts["answers"]
    extends_labels = 2 * counts["known labels"] > counts["answers"] and not counts["long answers"]
    could_be_labels = kind.name != "json" and (kind.name == "labels" or are_brief or extends_labels)
    if 2 * counts["calls"] > counts["rows"] or (inherited.kind == "tool_calls" and kind.name == "text"):
        task = _calling_task(rows_with_defaults, notes)
    elif stated.schema is not None:
        task = _stated_json_task(rows, stated.schema, notes)
    elif stated.tags and stated.tags[0].is_text:
        task = Task("tags", constrained=True)
    elif inherited.kind != "text" and (not counts["answers"] or _fits(inherited, rows)):
        task = inherited
    elif inherited.kind == "labels" and could_be_labels:
        task = _labelling_task(rows, inherited, notes)
    elif inherited.kind == "json" and (kind.name == "json" or extends_labels):
        task = _json_task(rows, inherited, notes)
    elif kind.name == "text":
        task = Task()
    else:
        task = _labelling_task(rows, Task(), notes) if kind.name == "labels" else _json_task(rows, Task(), notes)
        if task.constrained and not trains_on_answers:
            task = _without_grammar(task, "this method does not teach the model to write the answers", notes)

    if stated.tags and task.kind in ("tags", "json"):
        task = _with_tags(task, rows, stated, inherited, notes)
    if task.kind != "text":
        task = replace(task, has_preamble=task.has_preamble or has_reasoning(rows))
    if task.kind == inherited.kind:
        task = replace(task, has_preamble=task.has_preamble or inherited.has_preamble)
    if task.constrained and stated.schema is None and _taught_other_answers(inherited, task, stated):
        task = _without_grammar(task, "the starting model was taught answers that the grammar would forbid", notes)

    defaults: Json = {name: value or getattr(inherited, name) for name, value in shared.items()}
    defaults["tools"] = merged_tools(inherited.tools, defaults["tools"])
    # A table of questions and answers is a one-turn task, but a chat model that is taught a style still chats.
    is_task = task.kind != "text" or kind.name == "labels" or are_brief or not stated.columns.keys().isdisjoint(ANSWERS)
    is_task = is_task or (inherited.one_turn and inherited.kind == "text") or _restates_prompts(rows)
    one_turn = is_task and not counts["dialogues"]
    rewrites = task.kind == "text" and one_turn and not are_brief and are_rewrites(rows())
    return replace(
        task,
        **defaults,
        rewrites=rewrites,
        max_prompt_tokens=None if rewrites else stated.max_prompt_tokens or inherited.max_prompt_tokens,
        omitted_tools=stated.omitted_tools or inherited.omitted_tools,
        one_turn=one_turn,
        # One story request in 20 is enough, since the drills derived from stories may outnumber them.
        request=EXAMPLE_REQUEST if 20 * counts["stories"] >= counts["rows"] else None,
        columns=stated.columns or (inherited.columns if task.kind == inherited.kind else {}),
    )


def _trained_turns(row: Row) -> list[Message]:
    return list(filter(is_trained, [*row["prompt"], *(row.get("completion") or row.get("chosen") or ())]))


def has_reasoning(rows: ReadRows) -> bool:
    return any("</think>" in turn["content"] or reasoning_of(turn) for row in rows() for turn in _trained_turns(row))


def _texts(rows: ReadRows) -> Iterator[tuple[str, str]]:
    """Yield each answer as it is trained, but without its reasoning, and the message that it answers."""
    for row in rows():
        for text in (turn["content"] for turn in _trained_turns(row)):
            yield strip_reasoning(text) if "</think>" in text else text, row["prompt"][-1]["content"]


def _restates_prompts(rows: ReadRows) -> bool:
    """Return whether most answers take most of their words from their prompts, as rewrites and summaries do."""
    shares = [share_in(text, prompt) for text, prompt in islice(_texts(rows), _COMPARED_ROWS)]
    return bool(shares) and median(shares) > 0.5


def are_rewrites(rows: Iterable[Row]) -> bool:
    """Return whether the first of these rows answer with their inputs, changed here and there."""
    answered = [row for row in islice(rows, _COMPARED_ROWS) if "prompt" in row and answer_of(row)]
    answers = [str(answer_of(row)) for row in answered]
    return AnswerKind.of(answers).name == "text" and are_edits(inputs_of(answered), answers)


def _with_tags(task: Task, rows: ReadRows, stated: Task, inherited: Task, notes: list[str]) -> Task:
    """Give the task the `stated` sets of tags, with only the tags that this run or an earlier one has trained."""
    tag_sets = []
    for tag_set in stated.tags:
        earlier = [name for own in inherited.tags if own.key == tag_set.key for name in own.names]
        trained = {tag for row in rows() for tag in tag_set.in_answer(answer_of(row) or "")}
        tag_sets.append(replace(tag_set, names=tag_set.in_order([*earlier, *trained, *tag_set.columns])))
    if has_contact_details(name for tag_set in tag_sets for name in tag_set.names):
        task = replace(task, tags=[replace(tag_set, names=[]) for tag_set in tag_sets])
        return _without_grammar(task, "its list of tags would save e-mail addresses or phone numbers", notes)
    task = replace(task, tags=tag_sets)
    if stated.schema is not None or not task.constrained:
        return task
    if not all(tag_set.names for tag_set in tag_sets):
        return _without_grammar(task, "no training row has a tag", notes)
    task = replace(task, schema=task.schema and schema_with_tags(task.schema, tag_sets))
    misfit = _first_misfit(task, rows)
    return task if misfit is None else _without_grammar(task, f"{_quoted(misfit)} does not fit the tags", notes)


def _taught_other_answers(inherited: Task, task: Task, stated: Task) -> bool:
    """Return whether the starting model learnt the same job with answers that the grammar of `task` lacks."""
    if inherited.kind == task.kind:
        return not inherited.constrained
    # A model of another kind gets tags only if the user asks for them, which starts a new job.
    is_new_job = inherited.has_other_answers(stated.columns) or task.kind == "tags"
    return inherited.has_one_answer and not is_new_job


def _without_grammar(task: Task, reason: str, notes: list[str]) -> Task:
    """Turn the grammar off. Its lists of values go with it, since they are the user's text and have no other use."""
    notes.append(f"answers are not held to a grammar, since {reason}")
    schema = task.schema and without_keyword(task.schema, "enum")
    return replace(task, labels=[], schema=schema, constrained=False)


def _first_misfit(task: Task, rows: ReadRows) -> str | None:
    """Return the first answer that the grammar of `task` forbids, or None."""
    accepts = acceptor(task.answer_grammar())
    return next((text for text, _ in _texts(rows) if not accepts(text)), None)


def _fits(task: Task, rows: ReadRows) -> bool:
    return task.constrained and task.kind != "tool_calls" and _first_misfit(task, rows) is None


def _labelling_task(rows: ReadRows, earlier: Task, notes: list[str]) -> Task:
    """Return the task with the rows' labels, and those of the `earlier` task that they add to."""
    labels = {answer for answer in map(answer_of, rows()) if answer}.union(earlier.labels)
    values = FieldStats()
    for text, prompt in _texts(rows):
        values.add(text, prompt)
    texts = values.strings.keys()
    spacing: Spacing = "standard" if texts <= labels and earlier.spacing == "standard" else "free"
    task = Task("labels", sorted(labels), None, spacing, constrained=True)

    lists_choices = _lists_choices(rows, task.labels)
    are_copied = values.has_copied_names(values.strings, earlier.labels) or (not earlier.labels and _are_copied(rows))
    if are_copied and not lists_choices:
        return _without_grammar(Task(), "they are copied from their prompts", notes)
    if has_contact_details(labels):
        return _without_grammar(task, "its list of labels would save e-mail addresses or phone numbers", notes)
    # Sums and names that were extracted repeat too, but a new row may well need another.
    may_be_extracted = not earlier.labels and values.mostly_copied and not values.is_closed_set
    if may_be_extracted or values.has_many_new(earlier.labels):
        return _without_grammar(task, "so many labels occur only once that a new row may need another", notes)
    others = {text.strip() for text in texts} - labels
    if others:
        return _without_grammar(
            task, f"an earlier turn has the answer {_quoted(min(others))}, which is no label", notes
        )

    counts = Counter(map(answer_of, rows()))
    for alike in AnswerKind("labels", task.labels).labels_that_look_alike():
        spellings = ", ".join(f"{label!r} ({counted(counts[label], 'row')})" for label in alike)
        notes.append(f"these are different labels, though only their case or punctuation differs: {spellings}")
    return task


def _are_copied(rows: ReadRows) -> bool:
    is_copied = [bool(find_words(text.strip(), prompt)) for text, prompt in islice(_texts(rows), _COMPARED_ROWS)]
    return fmean(is_copied) >= _COPIED_SHARE


def _lists_choices(rows: ReadRows, labels: list[str]) -> bool:
    """Return whether most prompts name most of the labels, as in "Is this good or bad?"."""
    choices, prompts = labels[:_COMPARED_LABELS], (prompt for _, prompt in islice(_texts(rows), _COMPARED_ROWS))
    return median(fmean(bool(find_words(label, prompt)) for label in choices) for prompt in prompts) > 0.5


def _json_task(rows: ReadRows, earlier: Task, notes: list[str]) -> Task:
    """Return the task with the strictest schema and spacing that allow the rows' answers and the `earlier` ones."""
    values, others, copied = FieldStats(), Counter[str](), Counter[str]()
    for text, prompt in _texts(rows):
        value = as_json(text)
        if value is None:
            others[text] += 1
            copied[text] += bool(find_words(text, prompt))
        else:
            values.add(value, prompt)
    recurring = {
        text for text, count in others.items() if count > max(1, copied[text]) and text and could_be_a_label(text)
    }
    labels = sorted({text for text in recurring if not has_contact_details([text])}.union(earlier.labels))

    known = [] if earlier.schema is None else [earlier.schema]
    definitions = {key: own[key] for own in known for key in ("$defs", "definitions") if key in own}
    strict, without_enums = (values.schema(enums, known) | definitions for enums in (True, False))
    task = Task("json", labels, strict, constrained=True)
    strays = [text for text in others if text not in labels]
    if strays:
        return _without_grammar(task, f"not every answer is JSON (first: {_quoted(strays[0])})", notes)

    schemas: list[tuple[Json, str | None]] = [
        (strict, None),
        (without_enums, "no field is limited to its values"),
        ({"anyOf": [{"type": "object"}, {"type": "array"}]}, "any object or array is allowed"),
    ]
    for (schema, loss), spacing in product(schemas, (earlier.spacing, "free") if known else SPACINGS):
        candidate = replace(task, schema=schema, spacing=cast(Spacing, spacing))
        try:
            if not _fits(candidate, rows):
                continue
        except SproutError:  # no grammar can be made of this schema
            continue
        if loss:
            notes.append(f"{loss}, since no stricter grammar allows every answer as it is written")
        elif _has_open_object(schema):
            notes.append("the grammar allows any keys in an object, since they vary or are copied from the prompts")
        for name in values.private_fields():
            notes.append(f"{name!r} may have any value, so that its contact details are not saved")
        return candidate
    return _without_grammar(task, "none allows every answer as it is written", notes)


def _has_open_object(schema: Json) -> bool:
    return json.dumps({"type": "object"}) in json.dumps(schema)


def _stated_json_task(rows: ReadRows, schema: Json, notes: list[str]) -> Task:
    """Return the task for `--schema`. The rows fit it, but a grammar can be stricter, above all about formats."""
    task = Task("json", schema=schema, constrained=True)
    notes += (f"the grammar does not enforce all of --schema ({remark})" for remark in unenforced(schema))
    misfit = _first_misfit(task, rows)
    if misfit is None:
        return task
    without_formats = replace(task, schema=without_keyword(schema, "format"))
    if _first_misfit(without_formats, rows) is None:
        notes.append(f"the grammar does not enforce the formats in --schema, which would forbid {_quoted(misfit)}")
        return without_formats
    notes.append(f"answers are not held to a grammar, since that of --schema would forbid {_quoted(misfit)}")
    return replace(task, constrained=False)


def _calling_task(rows: ReadRows, notes: list[str]) -> Task:
    remarks: dict[str, None] = {}

    @cache
    def acceptor_for(name: str, schema_text: str) -> Callable[[str], bool]:
        schema = json.loads(schema_text)
        for remark in unenforced(schema):
            remarks[f"the grammar does not enforce all of the tool {name!r} ({remark})"] = None
        return acceptor(arguments_grammar(schema))

    has_preamble, misfits = False, []
    for row in rows():
        schemas = argument_schemas(row.get("tools") or [])
        for turn in _trained_turns(row):
            has_preamble |= bool(turn["content"].strip())
            for call in calls_of(turn):
                schema, arguments = schemas.get(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)
                if schema is None or not acceptor_for(call["name"], json.dumps(schema))(arguments):
                    misfits.append(f"{call['name']} {arguments}")
    task = Task("tool_calls", constrained=True, has_preamble=has_preamble)
    if misfits:
        reason = f"{counted(len(misfits), 'call')} would not fit any of the tools (first: {_quoted(misfits[0])})"
        return _without_grammar(task, reason, notes)
    notes += islice(remarks, _SHOWN_REMARKS)
    return task


def _quoted(answer: str) -> str:
    return repr(answer if len(answer) <= _QUOTED_LENGTH else f"{answer[:_QUOTED_LENGTH]}...")
