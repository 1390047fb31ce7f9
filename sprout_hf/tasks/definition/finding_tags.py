"""Decide which answers of a file are sets of tags, and in which order the model is to write them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise
from statistics import fmean

from sprout_hf.data.conversion import sample_rows, usable_rows
from sprout_hf.data.opening import OpenData, records_of
from sprout_hf.data.records import as_flag, as_text, is_blank, is_missing, normalise_key
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import could_be_a_label, is_brief
from sprout_hf.tasks.definition.field_stats import FieldStats, has_contact_details
from sprout_hf.tasks.definition.tags import NO_TAGS, SEPARATORS, TagSet, split_at
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.words import find_words
from sprout_hf.tokenization.rows import Row, answer_of, as_json
from sprout_hf.utils.display import counted
from sprout_hf.utils.sampling import seeded_sample

NAME_OF_A_SEQUENCE = re.compile(r"(?i)step|stop|route|path|rank|sequence|sorted|ordered|plan")
NAME_OF_A_SET = re.compile(r"(?i)(tags|labels|categories|topics|intents|keywords|entities)$")

_SAMPLED_ROWS = 5000
_LONGEST_CELL = 300  # characters
_FEWEST_TAGS, _MOST_TAGS = 3, 500
_USES_OF_A_TAG = 3  # on average
_FEWEST_COMBINATIONS = 3
_RARE = 0.05
_STATED_SEPARATORS = f"{SEPARATORS}\n/+"


@dataclass(frozen=True)
class _Cells:
    """What the rows have in one place of their answers, with the prompt of each."""

    key: str | None
    name: str  # that of its column or key
    values: Sequence[object]
    prompts: list[str]


def find_tags(data: OpenData, flag: str | None, inherited: Task) -> list[TagSet]:
    """Return the sets of tags in the answers of `data`, and have it read a blank cell as an answer without tags.

    Args:
        flag: The value of `--tags`.
        inherited: The task of the model that is trained further or evaluated. The same job keeps its kind of answer.
    """
    flag = None if flag is None else str(flag).strip()
    if flag and flag.lower() == "false":
        return []
    prepared = Task.from_json(data.sources.prepared_with)
    columns = data.columns.mapping or prepared.columns
    continues = inherited.has_one_answer and not inherited.has_other_answers(columns)
    if continues and (inherited.tags or not flag):
        answers = _answers(data)[0] if inherited.tags else []
        extended = (_extended(own, answers, has_columns="+" in columns.get("completion", "")) for own in inherited.tags)
        tag_sets = list(filter(None, extended))
    else:
        tag_sets = prepared.tags or _recognise(data, flag, columns)
    if tag_sets and tag_sets[0].key is None and not tag_sets[0].columns:
        _read_blank_cells(data)
    return tag_sets


def _is_one_answer(row: Row) -> bool:
    turns = row.get("completion", ())
    is_plain = len(turns) == 1 and "tool_calls" not in turns[0] and "</think>" not in turns[0]["content"]
    return is_plain and row.get("label", True) and all(turn["role"] != "assistant" for turn in row["prompt"])


def _answers(data: OpenData) -> tuple[list[str], list[str]]:
    """Return a sample of the answers, and their prompts."""
    rows = (row for _, row in usable_rows(data, data.sources.train or data.sources.all) if _is_one_answer(row))
    sample = seeded_sample(rows, _SAMPLED_ROWS)
    return [answer_of(row) or "" for row in sample], [row["prompt"][-1]["content"] for row in sample]


def _recognise(data: OpenData, flag: str | None, columns: dict[str, str]) -> list[TagSet]:
    first_look = [answer_of(row) or "" if _is_one_answer(row) else "" for row in sample_rows(data)]
    could_be = [bool(answer) and (len(answer) <= _LONGEST_CELL or bool(as_json(answer))) for answer in first_look]
    if not flag and 2 * sum(could_be) <= len(could_be):  # a large file of chats is not read once more
        return []
    answers, prompts = _answers(data)
    values = list(map(as_json, answers))
    objects = [(value, prompt) for value, prompt in zip(values, prompts, strict=True) if isinstance(value, dict)]
    column = columns.get("completion", "")
    if 2 * len(objects) <= len(answers):
        cells = [answer if value is None else value for answer, value in zip(answers, values, strict=True)]
        places, marked = [_Cells(None, column, cells, prompts)], None
    else:
        records, prompts = [value for value, _ in objects], [prompt for _, prompt in objects]
        keys = dict.fromkeys(key for record in records for key in record)
        places = [_Cells(key, key, [record.get(key) for record in records], prompts) for key in keys]
        marked = _tags_in_flag_columns(records, is_stated=str(flag).lower() == "true") if "+" in column else None

    if not flag:
        found = [_as_tags(place, is_stated=False) for place in places]
    elif flag.lower() == "true":
        found = [_as_tags(place, is_stated=len(places) == 1) for place in places]
    else:
        found = [_as_tags(place, is_stated=True) for place in _named(places, flag)]
    tag_sets = [own for own in (marked, *found) if own]
    if flag and not tag_sets:
        raise SproutError(
            f"--tags {flag} finds no tags in the answers; name a column or a key that holds text or lists"
        )
    return tag_sets


def _named(places: Sequence[_Cells], flag: str) -> list[_Cells]:
    by_name = {normalise_key(place.name): place for place in places}
    for name in flag.split(","):
        if normalise_key(name) not in by_name:
            known = ", ".join(filter(None, ["true", "false", *(place.name for place in places)]))
            raise SproutError(f"the answers have no column or key {name.strip()!r}; --tags takes {known}")
    return [by_name[name] for name in dict.fromkeys(map(normalise_key, flag.split(",")))]


def _as_tags(cells: _Cells, is_stated: bool) -> TagSet | None:
    """Return the tags in these cells. Unless the user has stated that they are tags, they must look like them."""
    filled = [(value, prompt) for value, prompt in zip(cells.values, cells.prompts, strict=True) if value is not None]
    texts = [value for value, _ in filled if isinstance(value, str)]
    items = [item for value, _ in filled if not isinstance(value, str) for item in _as_list(value)]
    if not filled or not all(isinstance(item, str) for item in items):
        return None
    separator = _separator_of(texts, is_stated) if 2 * len(texts) > len(filled) else None
    lists = [_parts(value, separator) for value, _ in filled]
    spellings = _spellings(lists)
    lists = [[spellings[tag.casefold()] for tag in own] for own in lists]
    if not spellings or not (is_stated or _look_like_tags(lists, [prompt for _, prompt in filled], cells.name)):
        return None
    if len(spellings) > _MOST_TAGS:
        raise SproutError(f"--tags finds {len(spellings):,} different tags, and the most is {_MOST_TAGS}; leave it out")
    if has_contact_details(spellings):
        raise SproutError("--tags would save e-mail addresses or phone numbers with the model; leave it out")
    return TagSet(_training_order(lists), cells.key, separator)


def _spellings(lists: Sequence[list[str]]) -> dict[str, str]:
    """Return the commonest spelling of each tag, by its lower-case form."""
    uses = Counter(tag for own in lists for tag in own)
    return {tag.casefold(): tag for tag, _ in reversed(uses.most_common())}


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def _parts(value: object, separator: str | None) -> list[str]:
    if isinstance(value, list):
        return [tag for item in value if (tag := as_text(item).strip())]
    parts = split_at(str(value), SEPARATORS if separator is None else separator.strip(" ") or " ")
    return [part for part in parts if part != NO_TAGS]


def _separator_of(texts: Sequence[str], is_stated: bool) -> str:
    """Return the first usual separator that is not rare, with the spaces that most cells have around it."""
    for sign in _STATED_SEPARATORS if is_stated else SEPARATORS:
        uses = Counter(spaced for text in texts for spaced in set(re.findall(f" ?{re.escape(sign)} ?", text)))
        if uses.total() > _RARE * len(texts) or (is_stated and uses):
            return uses.most_common(1)[0][0]
    words = [text.split() for text in texts]
    return " " if is_stated and _combine_freely(words) else ";"


def _look_like_tags(lists: Sequence[list[str]], prompts: Sequence[str], name: str) -> bool:
    return (
        not NAME_OF_A_SEQUENCE.search(name)
        and _are_a_closed_list(lists, prompts)
        and _combine_freely(lists)
        and not _order_matters(lists, prompts, name)
    )


def _are_a_closed_list(lists: Sequence[list[str]], prompts: Sequence[str]) -> bool:
    """Return whether the parts have a fixed vocabulary, unlike order numbers or names from the prompt."""
    uses = Counter(tag for own in lists for tag in own)
    if not _FEWEST_TAGS <= len(uses) <= min(_MOST_TAGS, uses.total() / _USES_OF_A_TAG):
        return False
    are_words = all(could_be_a_label(tag) and any(map(str.isalpha, tag)) for tag in uses)
    seen_once = sum(count == 1 for count in uses.values())
    if not are_words or seen_once > _RARE * uses.total() or has_contact_details(uses):
        return False
    stats = FieldStats()
    for own, prompt in zip(lists, prompts, strict=True):
        for tag in own:
            stats.add(tag, prompt)
    return not stats.has_copied_names(stats.strings, known=())


def _combine_freely(lists: Sequence[list[str]]) -> bool:
    """A tag may stand anywhere, but the second part of a label such as "yes, today" never opens an answer."""
    several = [own for own in lists if len(own) > 1]
    if len(set(map(frozenset, several))) < _FEWEST_COMBINATIONS:
        return False
    openings = {own[0] for own in lists if own}
    return fmean(tag in openings for own in several for tag in own[1:]) > 0.5


def _order_matters(lists: Sequence[list[str]], prompts: Sequence[str], name: str) -> bool:
    """Return whether the parts repeat, as commands do, or come in both orders for a reason, as a route's stops do."""
    several = [(own, prompt) for own, prompt in zip(lists, prompts, strict=True) if len(own) > 1]
    if fmean(len(set(own)) < len(own) for own, _ in several) > _RARE:
        return True
    pairs = {pair for own, _ in several for pair in combinations(own, 2)}
    if NAME_OF_A_SET.search(name) or not any((second, first) in pairs for first, second in pairs):
        return False
    # People type tags in any order too. But they often give only one, and the prompt seldom names the first.
    starts_in_prompt = fmean(bool(find_words(own[0], prompt)) for own, prompt in several)
    return fmean(len(own) == 1 for own in lists) < 2 * _RARE or starts_in_prompt > 0.5


def _training_order(lists: Sequence[list[str]]) -> list[str]:
    """Return the file's own order if all its rows agree on one, and otherwise the commonest tag first."""
    by_use = [tag for tag, _ in Counter(tag for own in lists for tag in own).most_common()]
    sorter = TopologicalSorter[str](dict.fromkeys(by_use, ()))
    for first, second in (pair for own in lists for pair in pairwise(dict.fromkeys(own))):
        sorter.add(second, first)
    try:
        return list(sorter.static_order())
    except CycleError:
        return by_use


def _flag_columns(records: Sequence[Json]) -> list[str]:
    """Return the columns that hold only 0, 1 and blanks."""
    keys = dict.fromkeys(key for record in records for key in record)
    cells = {key: [record[key] for record in records if record.get(key) is not None] for key in keys}
    return [key for key in keys if cells[key] and all(as_flag(cell) is not None for cell in cells[key])]


def _tags_in_flag_columns(records: Sequence[Json], is_stated: bool) -> TagSet | None:
    """Return the tags of a table that has a 0/1 column for each. One-hot columns are a label, and not tags."""
    columns = _flag_columns(records)
    lists = [[column for column in columns if as_flag(record.get(column))] for record in records]
    are_tags = len(columns) >= _FEWEST_TAGS and any(len(own) > 1 for own in lists)
    if not are_tags and not (is_stated and len(columns) > 1):
        return None
    cells = Counter(record.get(column) for record in records for column in columns).most_common()
    flag_values = [
        next((cell for cell, _ in cells if bool(as_flag(cell)) == is_on), int(is_on)) for is_on in (False, True)
    ]
    return TagSet(columns, _key_beside(columns, records), columns=columns, flag_values=flag_values)


def _key_beside(columns: Sequence[str], records: Sequence[Json]) -> str | None:
    """Return the key under which these 0/1 columns become a list, or None if the answers have nothing else."""
    others = {key for record in records for key in record}.difference(columns)
    key = "tags"
    while key in others:
        key = f"more_{key}"
    return key if others else None


def _extended(tag_set: TagSet, answers: Sequence[str], has_columns: bool) -> TagSet | None:
    """Return a model's tags with those that later `answers` add, or None if these are another kind of answer."""
    values = [answer if as_json(answer) is None else as_json(answer) for answer in answers]
    records = [value for value in values if isinstance(value, dict)]
    if tag_set.columns and has_columns:
        columns = list(dict.fromkeys([*tag_set.columns, *_flag_columns(records)]))
        return replace(tag_set, names=columns, columns=columns, key=tag_set.key or _key_beside(columns, records))
    if tag_set.key:
        cells = [record[tag_set.key] for record in records if tag_set.key in record]
    else:
        cells = [value for value in values if not isinstance(value, dict)]

    known = {name.casefold() for name in tag_set.names}
    texts = [cell for cell in cells if isinstance(cell, str) and cell.casefold() not in known]
    has_own_separator = tag_set.separator and any(tag_set.separator.strip() in text for text in texts)
    separator = tag_set.separator if has_own_separator else _separator_of(texts, is_stated=False)
    new = [[tag for tag in _parts(cell, separator) if tag.casefold() not in known] for cell in texts]
    new += [
        [tag for tag in _parts(cell, None) if tag.casefold() not in known] for cell in cells if isinstance(cell, list)
    ]
    other_answers = len(answers) - len(cells) + sum(not all(map(is_brief, tags)) for tags in new)
    if 2 * other_answers > len(answers):
        return None
    return replace(tag_set, names=[*tag_set.names, *sorted(_spellings(new).values())])


def _is_empty(cell: object) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and is_blank(cell))


def _read_blank_cells(data: OpenData) -> None:
    """Take a blank cell for "no tags", unless most cells of its file are blank, and so have yet to be labelled."""
    for source in data.sources.all:
        reading = data.readings[source.name]
        present = {key: None for record in reading.sample for key in record}
        keys = list(data.columns.answer_columns(present))
        if "prediction" in present:  # it stands in for a blank answer, and is itself blank where a server has failed
            keys = [] if present.keys() & {"prediction_refusal", "prediction_invalid"} else ["prediction"]
        for key in keys:
            values = (record.value for record in records_of(source, data.columns, data.account))
            blank = Counter(_is_empty(value[key]) for value in values if isinstance(value, dict) and key in value)
            if 0 < blank[True] <= blank[False]:
                reading.converters[key] = partial(_or_no_tags, reading.converters.get(key))
                note = f"{source.name}: a blank {key!r} is read as no tags, in {counted(blank[True], 'row')}"
                data.account.notes.general.append(note)


def _or_no_tags(convert: Callable[[object], object] | None, cell: object) -> object:
    if _is_empty(cell):
        return NO_TAGS
    return convert(cell) if convert else cell
