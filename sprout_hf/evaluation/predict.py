"""Answer every row of a file, and write the rows out again with their predictions. A stopped job can be resumed."""

import csv
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tqdm import tqdm

from sprout_hf.data.arrow import in_chunks
from sprout_hf.data.formats import (
    CONTEXTS,
    CONVERSATIONS,
    PROMPTS,
    REQUEST_KEYS,
    SYSTEMS,
    TEMPLATE_COLUMNS,
    message,
    read_request,
)
from sprout_hf.data.recognition import Columns, guess_prompt_column, strip_reasoning
from sprout_hf.data.records import (
    Fields,
    Note,
    Notes,
    Number,
    Row,
    UnusableRecord,
    as_text,
    as_written,
    is_missing,
    normalise_key,
    strings_in,
)
from sprout_hf.data.settings import DataOptions, FileOptions
from sprout_hf.data.sources import file_source
from sprout_hf.data.text_files import suffix_of
from sprout_hf.display import progress_bar
from sprout_hf.engine.sampler import Sampling, continuation_logprobs
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.prompts import Prompt, as_prompt, sample_answers
from sprout_hf.loading.models import DeviceOptions, load_on_device, row_tokenizer_of, weights_hash
from sprout_hf.storage import (
    FORMAT_VERSION,
    Json,
    one_writer,
    require_replaceable_file,
    sha256_of,
    staged_file,
    write_text,
)

logger = logging.getLogger(__name__)

_SAMPLED_CELLS = 200  # this many cells of each column are kept, to suggest a column as the prompt
_INPUTS = (*PROMPTS, *CONVERSATIONS, *CONTEXTS, *SYSTEMS, *TEMPLATE_COLUMNS, "history")
_LONGEST_HEADER = 1 << 20  # bytes in the first line of a journal
_CHUNK_ROWS = 128  # the journal is saved after this many rows
_CUT = "the answer did not end, and is cut off"
_ROW_GROUP_ROWS = 1000
SUFFIXES = (".csv", ".jsonl", ".parquet")
# This matches a cell that a spreadsheet would run as a formula. A signed number is not one.
_FORMULA = re.compile(r"(?![+-]?\d*\.?\d+([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")


class _RequestOptions(DataOptions):
    for_predictions = True


class Requests:
    """The rows of a file to answer. Iterating yields each with its line number."""

    def __init__(self, path: Path, columns: str | None, options: FileOptions, trained: Mapping[str, str]) -> None:
        """Check the file. Without `columns`, read those that the model was `trained` on, if the file has them."""
        if not path.is_file():
            raise SproutError(f"{path} is a folder; name one file in it" if path.is_dir() else f"{path}: no such file")
        self.path, self.notes, self.options = path, Notes(), options
        inputs = ",".join(f"{role}={column}" for role, column in trained.items() if role in _INPUTS)
        if not columns and inputs and set(Columns(inputs).mapping.values()) <= self._open(inputs).keys():
            columns = inputs
            self.notes.general.append(f"read with --columns {inputs}, as in training")
        self.notes = Notes(self.notes.general)
        cells = self._open(columns)
        options.require_use(self._source.settings)
        if not cells:
            raise SproutError(f"{path} has no rows")
        keys = ", ".join(islice(cells, 20))
        if absent := [column for column in self.columns.mapping.values() if column not in cells]:
            raise SproutError(f"{path} has no column {absent[0]!r}; its keys are: {keys}")
        if not self.columns.rename(cells)[0].keys() & REQUEST_KEYS:
            raise SproutError(f"{path} has no prompt among {keys}; name it with --columns {guess_prompt_column(cells)}")

    def __iter__(self) -> Iterator[tuple[int, Row | UnusableRecord]]:
        for record in self._source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            else:
                yield record.line, record.value

    def written(self) -> Iterator[Row]:
        """Yield every row as the file has it, including the unusable ones."""
        return (as_written(record) for _, record in self)

    def request(self, record: Row | UnusableRecord) -> Row:
        """Return the record's `prompt`, with any tools and other inputs of the chat template."""
        if isinstance(record, UnusableRecord):
            raise record
        return read_request(Fields(self.columns.rename(record)[0], set()))

    def _open(self, columns: str | None) -> dict[str, list[object]]:
        """Open the file, count its blank rows, and return every column with its first cells."""
        self.columns, self.blank_rows = Columns(columns), 0
        self._source = file_source(self.path, _RequestOptions(columns=columns, **vars(self.options)))
        by_column: dict[str, list[object]] = {}
        for _, record in self:
            self.blank_rows += not any(as_text(cell).strip() for cell in as_written(record).values())
            for key, value in record.items() if isinstance(record, dict) else ():
                if len(cells := by_column.setdefault(key, [])) < _SAMPLED_CELLS:
                    cells.append(value)
        return by_column


class TableWriter:
    """Writes rows to a file. Pass all rows to `survey` first, since the header or schema comes before any row."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix
        self.types: dict[str, pa.DataType | None] = {}  # None for a column of mixed values, which becomes text
        self.guarded = 0  # how many cells were escaped, since a spreadsheet would have taken them for formulas

    def survey(self, rows: Sequence[Row]) -> None:
        for name in dict.fromkeys(key for row in rows for key in row):
            known = self.types.setdefault(name, pa.null())
            if self.suffix == ".parquet" and known is not None:
                self.types[name] = _widened(known, [_plain(row.get(name)) for row in rows])

    def write(self, path: Path, rows: Iterable[Row], from_csv: Collection[str] = ()) -> None:
        """Write `rows` to `path`. The columns in `from_csv` came from a CSV file, and are written back unescaped."""
        if self.suffix == ".parquet":
            self._write_parquet(path, rows)
            return
        # Without a byte order mark, Excel reads the file in a legacy code page.
        encoding = "utf-8-sig" if self.suffix == ".csv" else "utf-8"
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if self.suffix == ".jsonl":
                file.writelines(f"{as_text(row)}\n" for row in rows)
                return
            writer = csv.writer(file)
            writer.writerow([self._cell(name, name in from_csv) for name in self.types])
            writer.writerows([self._cell(row.get(name), name in from_csv) for name in self.types] for row in rows)

    def _cell(self, value: object, as_it_is: bool) -> str:
        if as_it_is or not _FORMULA.match(text := as_text(value)):
            return as_text(value)
        self.guarded += 1
        return f"'{text}"

    def _write_parquet(self, path: Path, rows: Iterable[Row]) -> None:
        mixed = {name for name, kind in self.types.items() if kind is None or "struct<>" in str(kind)}
        schema = pa.schema((name, pa.string() if name in mixed else kind) for name, kind in self.types.items())

        def stored(name: str, value: object) -> object:
            return _plain(as_text(value) if name in mixed and not is_missing(value) else value)

        with pq.ParquetWriter(path, schema) as writer:
            for chunk in in_chunks(rows, _ROW_GROUP_ROWS):
                columns = {name: [stored(name, row.get(name)) for row in chunk] for name in self.types}
                writer.write_table(pa.Table.from_pydict(columns, schema))


def _plain(value: object) -> object:
    """Return `value` as Arrow can store it, with `Number`s parsed and lone surrogates escaped."""
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _widened(known: pa.DataType, values: list[object]) -> pa.DataType | None:
    """Return a type that holds both the `known` type and `values`, or None if there is none."""
    try:
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowException, OverflowError):
        return None


class Journal:
    """The results so far, from which a job resumes: a line of settings, then a JSON list for each chunk of rows."""

    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.rows = path, 0
        self._header = json.dumps({"format_version": FORMAT_VERSION, "predicting": settings}) + "\n"
        if not path.exists():
            return
        with path.open("rb+") as file:
            self._require_same(file.readline(_LONGEST_HEADER))
            end = file.tell()
            while (line := file.readline()).endswith(b"]\n") and b"\0" not in line:
                self.rows, end = self.rows + len(json.loads(line)), file.tell()
            file.truncate(end)  # a killed process may have left the last line incomplete

    def add(self, results: list[Json]) -> None:
        if not self.path.exists():
            write_text(self.path, self._header)
        with as_sprout_error(f"cannot write {self.path}"), self.path.open("ab") as file:
            file.write(json.dumps(results).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.rows += len(results)

    def __iter__(self) -> Iterator[Json]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from json.loads(line)

    def _require_same(self, line: bytes) -> None:
        try:
            saved = dict(json.loads(line)["predicting"])
        except (ValueError, KeyError, TypeError) as error:
            raise SproutError(f"{self.path} is in the way, and sprout-hf did not write it") from error
        settings = json.loads(self._header)["predicting"]
        if changed := [name for name, value in settings.items() if saved.get(name) != value]:
            raise SproutError(f"cannot resume {self.path}: {', '.join(changed)} changed; delete it to start again")


@dataclass(frozen=True)
class PredictionJob:
    """The settings of a job. With `choices`, the likeliest of them is picked and nothing is sampled."""

    sampling: Sampling
    seed: int = 0
    choices: Sequence[str] = ()
    column: str = "prediction"

    @property
    def added_columns(self) -> list[str]:
        probability = "probability" if self.column == "prediction" else f"{self.column}_probability"
        return [self.column, probability if self.choices else f"{self.column}_cut_off"]


def predict(name: str, requests: Requests, out: Path, job: PredictionJob, device_options: DeviceOptions) -> int:
    """Write `out`, and return its number of rows. After an interruption, the same call resumes."""
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}")
    require_replaceable_file(out, is_ours=lambda path: False, inputs=[requests.path])
    writer = TableWriter(out.suffix.lower())
    total = _survey(requests, writer, job)
    predictor = _Predictor(name, requests, job, device_options)
    out.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(out.with_name(f".{out.name}.lock"), out):
        settings = predictor.settings()
        journal = Journal(out.with_name(f"{out.name}.partial"), settings)
        if journal.rows:
            logger.info("Resuming after row %s.", f"{journal.rows:,}")
        chunk_rows = max(_CHUNK_ROWS, job.sampling.batch_size or 0)
        with progress_bar("Predicting", total, "row", initial=journal.rows) as bar:
            for chunk in in_chunks(islice(requests, journal.rows, None), chunk_rows):
                journal.add(predictor.answer(chunk, journal.rows, bar))
                bar.update(journal.rows - bar.n)
        if sha256_of(requests.path) != settings["the file"]:
            raise SproutError(f"{requests.path} changed while it was read; delete {journal.path} and start again")
        if not any("text" in result for result in journal):
            (first,) = (result["where"] for result in islice(journal, 1))
            journal.path.unlink()
            raise SproutError(f"{requests.path} has no usable prompt (first: {first})")
        _write(out, requests, journal, writer, job)
        journal.path.unlink()
    return total


def _survey(requests: Requests, writer: TableWriter, job: PredictionJob) -> int:
    """Show every row to `writer`, so that it knows the column types, and return the number of rows."""
    total = 0
    with progress_bar("Reading", None, "row") as bar:
        for rows in in_chunks(requests.written(), _CHUNK_ROWS):
            writer.survey(rows)
            total += len(rows)
            bar.update(len(rows))
    if taken := set(map(normalise_key, writer.types)) & set(map(normalise_key, job.added_columns)):
        raise SproutError(f"{requests.path} already has a column {min(taken)!r}; choose another --prediction_column")
    for line in requests.notes.lines():
        logger.warning("Note: %s", line)
    return total


def _write(out: Path, requests: Requests, journal: Journal, writer: TableWriter, job: PredictionJob) -> None:
    """Write each row with its result to `out`, and warn of the rows that have a remark."""
    from_csv = set(writer.types) if suffix_of(requests.path) == ".csv" else set()
    added = job.added_columns
    if not job.choices and not any(result.get("remark") == _CUT for result in journal):
        added = added[:1]  # no answer was cut off, so no column has to mark those
    writer.survey([dict(zip(added, ("", 0.0 if job.choices else False), strict=False))])
    counts, firsts = Counter[str](), dict[str, str]()

    def joined(row: Row, result: Json) -> Row:
        if remark := result.get("remark"):
            counts[remark] += 1
            firsts.setdefault(remark, result["where"])
        second = result.get("probability") if job.choices else remark == _CUT
        return row | dict(zip(added, (result.get("text"), second), strict=False))

    with staged_file(out) as staging:
        writer.write(staging, map(joined, requests.written(), journal), from_csv)
        require_replaceable_file(out, is_ours=lambda path: False, inputs=())  # again, after what may be hours
    for remark, count in counts.items():
        logger.warning("Note: %s row%s: %s (first: %s)", f"{count:,}", "s" * (count > 1), remark, firsts[remark])
    if writer.guarded:
        logger.warning(
            "Note: %d cells start with an added ', so that they open as text and not as a formula.", writer.guarded
        )


class _Predictor:
    """A loaded model that answers the requests a chunk at a time."""

    def __init__(self, name: str, requests: Requests, job: PredictionJob, device_options: DeviceOptions) -> None:
        self.requests, self.job = requests, job
        self.model, self.tokenizer = load_on_device(name, device_options)
        self.row_tokenizer = row_tokenizer_of(self.model, self.tokenizer)
        self.row_tokenizer.prompt([message("user", " ".join(job.choices) or "Hello")])  # fail early if unusable

    def settings(self) -> Json:
        """Return everything that decides the predictions, which a resume must not change."""
        flags = asdict(self.job.sampling) | {"seed": self.job.seed, "choices": self.job.choices}
        flags |= {"columns": self.requests.columns.mapping, **vars(self.requests.options)}
        del flags["batch_size"]
        model = [weights_hash(self.model), self.tokenizer.chat_template]
        return {
            "the file": sha256_of(self.requests.path),
            "the model": model,
            "the number of blank rows": self.requests.blank_rows or None,  # they shift the numbers of later rows
            **{f"--{k}": v for k, v in flags.items()},
        }

    def answer(self, records: list[tuple[int, Row | UnusableRecord]], first: int, bar: tqdm) -> list[Json]:
        """Return a result for each record. Seeds come from row numbers, which start at `first`."""
        results: list[Json] = [{} for _ in records]
        job, prompts, choice_tokens = self.job, {}, []
        for index, (line, record) in enumerate(records):
            try:
                prompt = self._prompt(record)
                choice_tokens += self._tokenize_choices(prompt)
                prompts[index] = prompt
            except UnusableRecord as problem:
                results[index] = {"remark": "no prediction", "where": f"line {line}: {problem.cause}"}
        if job.choices:
            predictions = self._choose(choice_tokens)
        else:
            numbers = [first + index for index in prompts]
            answers = sample_answers(
                self.model, self.tokenizer, list(prompts.values()), job.sampling, job.seed, numbers=numbers, bar=bar
            )
            predictions = [
                {"text": strip_reasoning(answer.text)} | ({} if answer.ended else {"remark": _CUT})
                for (answer,) in answers
            ]
        for index, result in zip(prompts, predictions, strict=True):
            results[index] = result | ({"where": f"line {records[index][0]}"} if "remark" in result else {})
        return results

    def _prompt(self, record: Row | UnusableRecord) -> Prompt:
        row, row_tokenizer = self.requests.request(record), self.row_tokenizer
        row_tokenizer.check("\n".join(strings_in(row)))
        length = len(row_tokenizer.text(row_tokenizer.chat.prompt(row["prompt"], row)))
        if length >= row_tokenizer.max_length:
            raise UnusableRecord(f"its {length:,} tokens fill the context")
        return as_prompt(row)

    def _tokenize_choices(self, prompt: Prompt) -> list[tuple[list[int], list[int]]]:
        """Return the prompt's tokens and each choice's, with its stop token, exactly as training would have them."""
        pairs = []
        for choice in self.job.choices:
            tokens = self.row_tokenizer.row(prompt.row(completion=[message("assistant", choice)]))[-1]
            ids = tokens.ids.tolist()
            start = len(ids) - int(tokens.weights[::-1].argmin())  # after the last token that is not trained on
            pairs.append((ids[:start], ids[start:]))
        return pairs

    def _choose(self, pairs: list[tuple[list[int], list[int]]]) -> list[Json]:
        """Return the likeliest choice for each prompt, with its probability among the choices."""
        choices = self.job.choices
        prompts, continuations = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        logprobs = continuation_logprobs(self.model, prompts, continuations, self.job.sampling.batch_size)
        probabilities, best = torch.tensor(logprobs).view(-1, len(choices)).softmax(1).max(1)
        return [
            {"text": choices[index], "probability": round(probability, 6)}
            for index, probability in zip(best.tolist(), probabilities.tolist(), strict=True)
        ]
