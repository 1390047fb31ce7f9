"""Store rows as Arrow `Dataset`s, and tokenize them.

`load_splits` reads the rows once, and tokenizes them with `Dataset.map`, which supplies the processes and the cache.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, Json, List, Value

from sprout_hf.tokenization.account import Account, Drop
from sprout_hf.tokenization.rows import SOURCE_COLUMN, Note, Row, UnusableRecord
from sprout_hf.utils.arrow import (
    BATCH_ROWS,
    cache_entry,
    discard,
    iterate_rows,
    library_progress,
    temporary_path,
    usable_cores,
    write_dataset,
)

# Takes a row and a list to add notes to. Returns the row's token sequences, and how many of their tokens are trained.
Tokenize = Callable[[Row, list[Note]], tuple[list[Row], int | None]]
PlacedRow = tuple[str, str, int, Row]  # a row, after its split, its file and its line

_CACHED_BYTES = 1_000_000  # smaller data is not cached, since it is tokenized in about a second
_PARALLEL_BYTES = 4_000_000
_MESSAGE_COLUMNS = ("prompt", "completion", "chosen", "rejected")
_PLAIN_MESSAGES = List({"role": Value("string"), "content": Value("string")})
_FEATURES = {"tools": List(Json()), "documents": List(Json()), "chat_template_kwargs": Json(), "label": Value("bool")}
_STAGED = Features(split=Value("string"), file=Value("string"), line=Value("int64"), row=Value("large_string"))
# Tokenizing records these for each row, beside the token columns.
_OUTCOME = {
    "index": Value("int64"),
    "trained": Value("int64"),
    "problem": Value("string"),
    "notes": Value("string"),
    "split": Value("string"),
}


class Split(NamedTuple):
    """One split, as `load_splits` returns it."""

    rows: Dataset
    tokens: Iterable[pa.Table]  # batches of the token columns, which can be iterated only once
    sha256: str  # the hash of the rows that were read


class StagedRows:
    """The rows of all splits, as JSON text. Their Arrow types are known only once all of them have been seen."""

    def __init__(self, rows: Iterable[PlacedRow]) -> None:
        self.digests: dict[str, hashlib._Hash] = {}
        self._columns: Row = {}  # every column so far, with its latest value
        self._plain = True  # whether every message is a role and a content
        self.dataset = write_dataset(map(self._stage, rows), _STAGED)

    def _stage(self, item: PlacedRow) -> Row:
        split, file, line, row = item
        self._columns |= row
        self._plain = self._plain and all(len(turn) == 2 for key in _MESSAGE_COLUMNS for turn in row.get(key, ()))
        text = json.dumps(row)
        # The hash leaves out where a row came from, since its file may move between two resumes.
        content = json.dumps(row | {SOURCE_COLUMN: ""}) if SOURCE_COLUMN in row else text
        self.digests.setdefault(split, hashlib.sha256()).update(content.encode())
        return {"split": split, "file": file, "line": line, "row": text}

    def typed(self, split: str, dropped: Sequence[int] = ()) -> Dataset:
        """Return a split in TRL's format, without the `dropped` indices. Columns whose keys vary by row are `Json`."""
        kinds = _FEATURES | dict.fromkeys(_MESSAGE_COLUMNS, _PLAIN_MESSAGES if self._plain else List(Json()))
        scalars = {
            name: Value("float64" if isinstance(cell, float) else "string") for name, cell in self._columns.items()
        }
        features, skipped = Features({name: kinds.get(name, kind) for name, kind in scalars.items()}), set(dropped)
        as_json = [name for name, kind in features.items() if kind in (Json(), List(Json()))]

        def stored(row: Row) -> Row:
            for name in as_json:
                value = row.get(name, {} if name == "chat_template_kwargs" else None)  # TRL cannot take a null there
                if isinstance(value, list):
                    row[name] = [json.dumps(item, ensure_ascii=False) for item in value]
                else:
                    row[name] = None if value is None else json.dumps(value, ensure_ascii=False)
            return row

        staged = enumerate(iterate_rows(self.dataset))
        rows = (json.loads(item["row"]) for index, item in staged if item["split"] == split and index not in skipped)
        return write_dataset(map(stored, rows), features)


def load_splits(
    rows: Iterable[PlacedRow],
    account: Account,
    tokenizing: "TokenizeJob | None" = None,
) -> dict[str, Split]:
    """Return the splits that have rows. With `tokenizing`, a row that it refuses is dropped and counted too."""
    staged = StagedRows(rows)
    outcomes = tokenizing.run(staged) if tokenizing and staged.digests else None
    dropped = [] if outcomes is None else _account_for(outcomes, staged.dataset, account)
    loaded = {}
    for split, counts in account.counts.items():
        if not counts.kept:
            continue
        tokens = _tokens_of(split, outcomes, list(tokenizing.features)) if tokenizing else ()
        loaded[split] = Split(staged.typed(split, dropped), tokens, staged.digests[split].hexdigest())
    for dataset in (staged.dataset, outcomes):
        discard(dataset)
    return loaded


@dataclass(frozen=True)
class TokenizeJob:
    """Tokenizes staged rows. `key` holds everything that decides the tokens; without one, they are not cached."""

    tokenize: Tokenize
    features: Features  # the types of the token columns
    key: object = None
    num_proc: int | None = None

    def run(self, staged: StagedRows) -> Dataset:
        """Return a dataset with a line for each token sequence, and one for each row that gave none."""
        size = staged.dataset.data.nbytes
        digests = [(split, digest.hexdigest()) for split, digest in staged.digests.items()]
        folder = cache_entry((digests, self.key)) if self.key and size >= _CACHED_BYTES else temporary_path()
        # A fork from a thread of an application could copy locks that its other threads hold.
        may_fork = threading.current_thread() is threading.main_thread()
        processes = self.num_proc or (usable_cores() if size > _PARALLEL_BYTES else 1)
        folder.mkdir(exist_ok=True)
        with library_progress(shown=size >= _CACHED_BYTES):
            return staged.dataset.map(
                self._tokenize_batch,
                input_columns=["split", "row"],
                with_indices=True,
                batched=True,
                batch_size=250,
                remove_columns=staged.dataset.column_names,
                features=Features(_OUTCOME | self.features),
                cache_file_name=str(folder / "tokens.arrow"),
                new_fingerprint=folder.name,
                num_proc=processes if may_fork and processes > 1 else None,
                desc="Tokenizing",
            )

    def _tokenize_batch(self, splits: list[str], texts: list[str], indices: list[int]) -> dict[str, list]:
        lines = []
        for split, text, index in zip(splits, texts, indices, strict=True):
            notes, line = list[Note](), {"index": index, "split": split}
            try:
                sequences, trained = self.tokenize(json.loads(text), notes)
            except UnusableRecord as problem:
                lines.append(line | {"problem": json.dumps([problem.reason, problem.cause])})
                continue
            listed = json.dumps([[note.text, note.example] for note in notes]) if notes else None
            first, *others = sequences or [{}]
            lines += [line | first | {"trained": trained, "notes": listed}, *(line | other for other in others)]
        return {name: [line.get(name) for line in lines] for name in (*_OUTCOME, *self.features)}


def _account_for(outcomes: Dataset, staged: Dataset, account: Account) -> list[int]:
    """Add what tokenizing found to the account, and return the indices of the refused rows."""
    dropped, places = [], staged.select_columns(["file", "line"])
    for line in iterate_rows(outcomes.select_columns(list(_OUTCOME))):
        counts = account.counts[line["split"]]
        place = places[line["index"]] if line["problem"] or line["notes"] else {}
        if line["problem"]:
            dropped.append(line["index"])
            counts.kept -= 1
            if line["split"] == "validation":
                account.refused_validation.append(json.loads(staged[line["index"]]["row"]))
            account.drop(Drop(line["split"], place["file"], place["line"], *json.loads(line["problem"])))
        elif line["trained"] is not None:
            counts.assistant_tokens = (counts.assistant_tokens or 0) + line["trained"]
        if line["notes"]:
            account.notes.add(place["file"], place["line"], [Note(*note) for note in json.loads(line["notes"])])
    return dropped


def _tokens_of(split: str, outcomes: Dataset, columns: list[str]) -> Iterator[pa.Table]:
    wanted = (pc.field("split") == split) & pc.field("problem").is_null()
    return (table.filter(wanted).select(columns) for table in outcomes.with_format("arrow").iter(BATCH_ROWS))
