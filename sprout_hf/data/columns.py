"""Read the columns that `--columns` names, which may be several or nested, and suggest a value for that flag."""

import re
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean

from sprout_hf.data.cells import cell_text
from sprout_hf.data.corrections import CORRECTED, read_correction
from sprout_hf.data.exports import unwrap, with_correction
from sprout_hf.data.formats import ANSWERS, CONVERSATIONS, MEDIA_COLUMNS, PROMPTS, SYSTEMS
from sprout_hf.data.records import as_flag, as_text, is_blank, is_missing, normalise_key, parse_cell
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS, Purpose, Row, UnusableRecord

_ALIASES = {
    **dict.fromkeys(["chosen_messages", "preferred_output", "chosen_response", "response_chosen"], "chosen"),
    **dict.fromkeys(
        ["rejected_messages", "non_preferred_output", "rejected_response", "response_rejected"], "rejected"
    ),
    "kto_tag": "label",
    "random_sentence": "sentence",
}
_MAIN_NAMES = ("prompt", "completion", "context", "system", "messages", "chosen", "rejected", "label", "text")
_NAMES = (*_MAIN_NAMES, "history", "reasoning", *CONVERSATIONS, *PROMPTS, *ANSWERS, *SYSTEMS, *TEMPLATE_COLUMNS)
_ALWAYS_READ = (*TEMPLATE_COLUMNS, "functions", *MEDIA_COLUMNS)
ANSWERS_TO_A_TEXT = ("prediction", *ANSWERS, "summary", "highlights", "translation")
LABELS = ("label", "labels", "category", "class", "intent")
_METADATA = re.compile(
    r"^unnamed|(^|_)(ids?|idx|index|uuid|hash|url|path|file|filename|source|dump|date|time|timestamp|meta|metadata"
    r"|title|author|licen[cs]e|length|count|split)$"
)
ANSWER_NAMES = (*ANSWERS, "chosen", "rejected")
_NUMBER = re.compile(r"[-+]?[\d.,]*")
_ID = re.compile(r"^unnamed|(^|[_.])(id|idx|index|uuid)$")
_MOST_FIELDS = 100  # that a suggestion looks at
_ABSENT = object()


class Columns:
    """The user's `--columns NAME=COLUMN,...`. If any are given, no other column is read as a prompt or an answer.

    A column may be a path such as `ticket.body`, or several joined by `+`.
    """

    def __init__(self, option: str | None, purpose: Purpose = "prompts", other_names: Sequence[str] = ()) -> None:
        """`other_names` are the columns that further dataset formats read."""
        self.mapping = parse_columns(option)  # each column as it was typed, which is how prompts and JSON name it
        for name, column in self.mapping.items():
            if name not in (*_NAMES, *other_names):
                raise _bad_pair(f"{name}={column}", other_names)
        self.other_names = other_names
        self.known = {*_NAMES, *other_names, *_ALIASES}  # the names that mark a table's header
        if self.mapping:
            paths = [path for column in self.mapping.values() for path in (column, *column.split("+"))]
            self.known = {normalise_key(name) for path in paths for name in (path, path.partition(".")[0])}
        self.known.add(CORRECTED)
        self.reads_predictions = purpose in ("any", "supervised", "references")
        # A model is scored against a prediction only if the user has named that column.
        self._needs_corrections = purpose == "references" and "prediction" not in self.known

    def absent(self, records: Sequence[Row], or_predicted: bool = False) -> list[str]:
        """Return the named columns that none of the `records` has. With `or_predicted`, a prediction may stand in."""
        if any(CORRECTED in row for row in records):  # corrections have columns of their own
            records = [row for row in records if row and CORRECTED not in row]
            if not records:
                return []
        excused = ANSWERS if or_predicted and any(map(self.is_predicted, records)) else ()
        return [path for path in self._paths(records, excused) if all(_follow(row, path) is _ABSENT for row in records)]

    def is_predicted(self, row: Row) -> bool:
        """Return whether a row's answer is the `prediction` of `sprout predict`, for want of one of its own."""
        if not self.reads_predictions or "prediction" not in row:
            return False
        own = self._split({key: cell for key, cell in row.items() if not key.startswith("prediction")})[0]
        answers = [own[key] for key in own.keys() & {*ANSWER_NAMES, *CONVERSATIONS}]
        return bool(self._answer_name) and all(is_missing(cell) or is_blank(cell) for cell in answers)

    @property
    def _answer_name(self) -> str | None:
        """Return the name under which a prediction would be read, unless the user reads only a part of it."""
        names = (name for name, column in self.mapping.items() if not re.match(r"(?i)prediction\.|correction$", column))
        return next((name for name in names if name in ANSWERS), None) if self.mapping else "completion"

    def answer_columns(self, record: Row) -> dict[str, bool]:
        """Return the keys of a record that hold its answer, and for each whether it is a field of a JSON answer."""
        if not self.mapping:
            return dict.fromkeys(record.keys() & {*ANSWER_NAMES, "prediction"}, False)
        answers = [_parts(column, record) for name, column in self.mapping.items() if name in ANSWER_NAMES]
        return {normalise_key(path): len(paths) > 1 for paths in answers for path in paths}

    def finds_any(self, records: Sequence[Row]) -> bool:
        return len(self.absent(records)) < len(self._paths(records))

    def _paths(self, records: Sequence[Row], skipped: Container[str] = ()) -> list[str]:
        keys = {key: None for record in records for key in record}
        return [path for name, column in self.mapping.items() if name not in skipped for path in _parts(column, keys)]

    def rename(self, row: Row) -> tuple[Row, Row]:
        """Split a row into the columns that may be read, under their standard names, and the others."""
        if CORRECTED in row:
            return read_correction(row), {}
        corrected = with_correction(row, self.known)
        readable, others = self._split(corrected)
        if self.is_predicted(row) and not readable.keys().isdisjoint(PROMPTS):
            kept = {key: cell for key, cell in readable.items() if key not in (*ANSWERS, "prediction")}
            answer = corrected["prediction"]
            if self._needs_corrections and not as_text(row.get("correction")).strip():
                answer = UnusableRecord("its only answer is a model's prediction", "predicted")
            readable = kept | {str(self._answer_name): answer}
            others.pop("prediction", None)
        elif self.reads_predictions and "prediction" in readable and not readable.keys().isdisjoint(ANSWER_NAMES):
            others["prediction"] = readable.pop("prediction")  # the row's own answer counts, whatever is wrong with it
        return unwrap(readable), others

    def _split(self, row: Row) -> tuple[Row, Row]:
        if not self.mapping:
            renamed = {_ALIASES.get(key, key): value for key, value in row.items()}
            return renamed if len(renamed) == len(row) else row, {}
        readable, others = {}, dict(row)
        for name, column in self.mapping.items():
            cells = {path: _follow(row, path) for path in _parts(column, row)}
            value = _joined(cells, as_object=name in ANSWER_NAMES)
            if value is not _ABSENT:
                readable[name] = value
            for key in map(normalise_key, cells):
                others.pop(key if key in row else key.partition(".")[0], None)
        # A true/false label is always read, since a false answer must not be trained on. 0 or 1 could be a class.
        labelled = ["label"] if as_flag(others.get("label"), bits=False) is not None else []
        for key in (*_ALWAYS_READ, *labelled):
            if key in others and key not in readable:
                readable[key] = others.pop(key)
        return readable, others


def parse_columns(option: str | None) -> dict[str, str]:
    """Return the column for each name in a value of `--columns`."""
    mapping: dict[str, str] = {}
    if not option:
        return mapping
    for pair in re.split(r",(?=[^,=]*=)", option):  # a column's own name may have a comma
        name, _, column = pair.partition("=")
        name, column = normalise_key(name), column.strip()
        if not column:
            raise _bad_pair(pair)
        if mapping.setdefault(name, column) != column:
            raise SproutError(f"--columns gives {name} twice; to read several columns, join them with +")
    return mapping


def _bad_pair(pair: str, other_names: Sequence[str] = ()) -> SproutError:
    names = ", ".join(dict.fromkeys((*_MAIN_NAMES, *TEMPLATE_COLUMNS, *other_names)))
    return SproutError(f"--columns takes NAME=COLUMN with a name among {names}; got {pair!r}")


def columns_option(mapping: Mapping[str, object]) -> str:
    """Return the value of `--columns` for a mapping, in which a list stands for several columns."""
    joined = {name: "+".join(map(str, own)) if isinstance(own, list | tuple) else own for name, own in mapping.items()}
    return ",".join(f"{name}={column}" for name, column in joined.items())


def spelt_as_trained(option: str | None, trained: Mapping[str, str]) -> str | None:
    """Return `--columns` with the spelling and the order of training, wherever it names the same columns.

    A prompt or a JSON answer of several columns has their names in it, so another spelling would be another text.
    """
    mapping = parse_columns(option)
    for name in mapping.keys() & trained.keys():
        given, own = ({normalise_key(path) for path in side[name].split("+")} for side in (mapping, trained))
        if given == own and len(own) > 1:
            mapping[name] = trained[name]
    return columns_option(mapping) or None


def require_trained_layout(name: str, prompts: Sequence[str], trained: Mapping[str, str]) -> None:
    """Refuse a file of bare `prompts`, if the model was trained on a named line for each of several columns."""
    columns = [path.strip() for path in trained.get("prompt", "").split("+")]
    starts = tuple(f"{column}: " for column in columns)
    if len(columns) > 1 and all(columns) and not any(prompt.startswith(starts) for prompt in prompts):
        raise SproutError(
            f"the model was trained on the columns {' and '.join(columns)}, and {name} has none of them; "
            "give each row those columns"
        )


def only_inputs(columns: Mapping[str, str]) -> str | None:
    """Return `--columns` without the answers, which rows that are still to be answered do not have."""
    inputs = {name: column for name, column in columns.items() if name not in ANSWER_NAMES}
    return columns_option(inputs) or None


def columns_hint(mapping: Mapping[str, str]) -> str:
    return shlex.quote(columns_option(mapping))


def _parts(column: str, row: Row) -> list[str]:
    return [column] if normalise_key(column) in row else [part.strip() for part in column.split("+")]


def _follow(value: object, path: str) -> object:
    """Return what `path` leads to in `value`, or `_ABSENT`. A key whose own name has a dot wins."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # a table's cell holds JSON as text
        with suppress(UnusableRecord):
            value = parse_cell(value, path)
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    fields, (first, _, rest) = {normalise_key(key): item for key, item in items}, path.partition(".")
    if normalise_key(path) in fields or not rest:
        return fields.get(normalise_key(path), _ABSENT)
    return _follow(fields.get(normalise_key(first)), rest)


def _joined(cells: Row, as_object: bool) -> object:
    """Join several answers into one JSON object, or several inputs into named lines."""
    if len(cells) == 1:
        return next(iter(cells.values()))
    values = {
        path: None if cell is _ABSENT or is_missing(cell) or (isinstance(cell, str) and is_blank(cell)) else cell
        for path, cell in cells.items()
    }
    if as_object:  # with every cell blank, the row has not been answered yet
        return as_text(values) if any(value is not None for value in values.values()) else ""
    lines = [f"{path}: {cell_text(value)}" for path, value in values.items() if value is not None]
    return "\n".join(lines)


def is_metadata(column: str) -> bool:
    return bool(_METADATA.search(column)) and not set(column.split("_")) & {*LABELS, "tag", "target"}


def _leaves(value: object, path: str) -> Iterator[str]:
    """Yield the path of each field, also inside objects and lists that have one item."""
    if isinstance(value, dict) or (isinstance(value, list) and len(value) == 1):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    elif not is_missing(value):
        yield path


def varying_fields(records: Sequence[Row]) -> dict[str, list[str]]:
    """Return the values of each field that could be a prompt or an answer: no id, and not the same in every row."""
    paths, cells = dict.fromkeys(path for record in records for path in _leaves(record, "")), {}
    for path in list(paths)[:_MOST_FIELDS]:
        # Where a list has several items in any row, the whole list is the field.
        if not _ID.search(path) and not any(path.startswith(f"{other}.0") for other in paths):
            found = (_follow(record, path) for record in records)
            cells[path] = [as_text(cell) for cell in found if cell is not _ABSENT]
    return {path: values for path, values in cells.items() if len(set(values)) > 1 or len(records) == 1}


def guess_columns(records: Sequence[Row]) -> dict[str, str]:
    """Suggest `--columns`. Without known names, the longest text is the prompt, and the columns after it the answer."""
    cells = varying_fields(records)
    words = [path for path, values in cells.items() if not all(map(_NUMBER.fullmatch, values))]
    paths = words if len(words) > 1 else list(cells)
    if len(paths) < 2:
        is_column = paths and "." not in paths[0]
        return {"text": paths[0]} if is_column else {"prompt": "A", "completion": paths[0] if paths else "B"}
    named = next((path for path in ANSWERS_TO_A_TEXT if path in paths), None)
    repeated = [path for path in paths if 2 * len(set(cells[path])) <= len(cells[path])]
    candidates = [path for path in paths if path != named and path not in repeated] or paths
    candidates = [path for path in candidates if path != (named or paths[-1])] or candidates
    longest = max(candidates, key=lambda path: fmean(map(len, cells[path])))
    prompt = next((path for path in PROMPTS if path in paths), longest)
    place = list(cells).index(prompt)
    before, after = list(cells)[:place], [path for path in list(cells)[place + 1 :] if not is_metadata(path)]
    inputs = [path for path in before if path in candidates and path in words and after and not named]
    answers = [named] if named else after or [path for path in paths if path != prompt][-1:]
    return {"prompt": "+".join([*inputs, prompt]), "completion": "+".join(answers)}


def guess_prompt_column(records: Sequence[Row], trained: Mapping[str, str]) -> str:
    """Suggest as the prompt the field with the most text, but no answer. `trained` has the columns of training."""
    answers = {*ANSWERS_TO_A_TEXT, *LABELS}
    answers.update(normalise_key(path) for name in ANSWER_NAMES for path in trained.get(name, "").split("+"))
    cells = {path: values for path, values in varying_fields(records).items() if path not in answers}
    return columns_hint({"prompt": max(cells, key=lambda path: sum(map(len, cells[path])), default="A")})
