"""Read data with what the user has stated about its task, which joins the pipeline as a transform of the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

from sprout_hf.data.conversion import sample_rows
from sprout_hf.data.opening import OpenData
from sprout_hf.data.records import SourcedRow
from sprout_hf.data.splitting import split_rows
from sprout_hf.data.transforms import transform_rows
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.own_columns import OWN_COLUMNS
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tokenization.account import SPLITS
from sprout_hf.tokenization.rows import Row, UnusableRecord, strings_in


def stated_rows(
    data: OpenData,
    stated: StatedTask,
    splits: Sequence[str] = SPLITS,
    limit: int | None = None,
    seed: int = 0,
    was_trained: Callable[[Row], bool] | None = None,
) -> Iterator[SourcedRow]:
    """Stream the rows of `splits` through the whole pipeline, with what was `stated` as its last transform."""
    _require_use(data, stated)
    data.account.notes.used_elsewhere.add(f"column {OWN_COLUMNS!r}")
    items = split_rows(data, splits, limit, was_trained, stated.to_prompt)
    return transform_rows(data, items, seed, extra_transforms=[partial(_with_stated, data, stated)])


def read_rows(data: OpenData, stated: StatedTask, split: str, seed: int = 0) -> Iterator[Row]:
    """Yield the rows of `read_sourced_rows`, without their records."""
    return (item.row for item in read_sourced_rows(data, stated, split, seed))


def read_sourced_rows(data: OpenData, stated: StatedTask, split: str, seed: int = 0) -> Iterator[SourcedRow]:
    """Yield the rows of `split`, or of the first split that the data has, and then warn of those that were dropped."""
    if not data.sources[split]:
        split = next(other for other in SPLITS if data.sources[other])
    try:
        yield from stated_rows(data, stated, [split], seed=seed)
    finally:
        data.account.log_remarks(split)
    if not data.account.counts[split].kept:
        raise data.no_rows_error(split)


def uses_tools(data: OpenData, stated: StatedTask) -> bool:
    """Return whether tools were stated, or a sample of the rows has tools or calls."""
    rows = sample_rows(data)
    turns = [turn for row in rows for key in ("prompt", "completion", "chosen") for turn in row.get(key, ())]
    return bool(stated.tools) or any("tools" in row for row in rows) or any("tool_calls" in turn for turn in turns)


def given_task(data: OpenData, stated: StatedTask) -> Json:
    """Return the parts of the task that the user gave, here or to `sprout prepare`, and the rows' tags."""
    given: Json = {
        "columns": data.columns.mapping,
        "schema": stated.schema,
        "max_prompt_tokens": stated.max_prompt_tokens,
    }
    given = data.sources.prepared_with | _filled(given) | {"tags": list(map(asdict, stated.tags))}
    return _filled(given)


def _filled(values: Json) -> Json:
    return {name: value for name, value in values.items() if value}


def _require_use(data: OpenData, stated: StatedTask) -> None:
    try:
        data.check("\n".join(strings_in([stated.system, stated.tools])))
    except UnusableRecord as problem:
        raise SproutError(f"--system or --tools is refused: {problem.cause}") from problem
    given = [name for name in ("system", "tools", "schema") if getattr(stated, name)]
    is_plain_text = data.purpose == "text" or (data.purpose == "any" and "text" in data.kinds)
    if given and is_plain_text:
        raise SproutError(
            f"--{given[0]} is for prompts and answers, and these rows are plain text; "
            "leave it out, or name a prompt and an answer with --columns"
        )


def _with_stated(data: OpenData, stated: StatedTask, item: SourcedRow) -> list[Row]:
    if "prompt" not in item.row:
        return [item.row]
    unused: set[str] = set()
    try:
        row = stated.apply(item.row, unused, drops_misfits=data.purpose != "references")
    except UnusableRecord:
        if item.split == "validation":  # the model cannot get it right, so it counts as wrong
            data.account.refused_validation.append(stated.apply(item.row, set(), drops_misfits=False))
        raise
    if unused:
        data.account.notes.add_unused(item.record.file, unused)
    return [row]
