"""Answer every row of a file, and write the rows out again with their predictions. A stopped job can be resumed."""

import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

import torch
from tqdm import tqdm

from sprout_hf.data.arrow import in_chunks
from sprout_hf.data.columns import ANSWER_NAMES, Columns, columns_option, guess_prompt_column
from sprout_hf.data.formats import (
    REQUEST_KEYS,
    message,
    read_request,
)
from sprout_hf.data.holdout import seeded_sample, text_hash
from sprout_hf.data.records import (
    Fields,
    Message,
    Note,
    Notes,
    Row,
    UnusableRecord,
    as_text,
    as_written,
    normalise_key,
    parse_json,
)
from sprout_hf.data.schemas import keys_of
from sprout_hf.data.settings import DataOptions, FileOptions
from sprout_hf.data.sources import file_source
from sprout_hf.data.stated import StatedTask
from sprout_hf.data.task import Task
from sprout_hf.data.text_files import suffix_of
from sprout_hf.display import progress_bar
from sprout_hf.engine.sampler import Sampling, continuation_logprobs
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.inference.models import LocalModel
from sprout_hf.inference.prompts import Answer, Prompt, as_prompt
from sprout_hf.inference.served import ServedModel
from sprout_hf.inference.tables import SUFFIXES, TableWriter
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

Model = LocalModel | ServedModel

_SAMPLED_RECORDS = 200  # in which the columns are looked for
_LONGEST_HEADER = 1 << 20  # bytes in the first line of a journal
_CHUNK_ROWS = 128  # the journal is saved after this many rows
_CUT = "the answer did not end, and is cut off"
_INVALID = "no prediction, since the answer does not fit the labels or the schema"


class _RequestOptions(DataOptions):
    for_predictions = True


class Requests:
    """The rows of a file to answer. Iterating yields each with its line number."""

    def __init__(self, path: Path, columns: str | None, options: FileOptions, task: Task, stated: StatedTask) -> None:
        """Check the file. Without `columns`, read those that the `task` was trained on, if the file has any of them."""
        if not path.is_file():
            raise SproutError(f"{path} is a folder; name one file in it" if path.is_dir() else f"{path}: no such file")
        self.path, self.notes, self.options, self.stated = path, Notes(), options, stated
        columns, inputs = (_only_inputs(mapping) for mapping in (Columns(columns).mapping, task.columns))
        if not columns and inputs and Columns(inputs).finds_any(self._open(inputs)):
            columns = inputs
            self.notes.general.append(f"read with --columns {inputs}, as in training")
        self.notes = Notes(self.notes.general)
        sample = self._open(columns)
        options.require_use(self._source.settings)
        if not sample:
            raise SproutError(f"{path} has no rows")
        keys = ", ".join(islice(dict.fromkeys(key for record in sample for key in record), 20))
        if absent := self.columns.absent(sample):
            raise SproutError(f"{path} has no column {absent[0]!r}; its keys are: {keys}")
        if not any(self.columns.rename(record)[0].keys() & REQUEST_KEYS for record in sample):
            raise SproutError(
                f"{path} has no prompt among {keys}; name it with --columns {guess_prompt_column(sample)}"
            )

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
        return self.stated.apply(read_request(Fields(self.columns.rename(record)[0], set())), set())

    def _open(self, columns: str | None) -> list[Row]:
        """Open the file, count its blank rows, and return a sample of its records in which every column appears."""
        self.columns, self.blank_rows = Columns(columns), 0
        self._source = file_source(self.path, _RequestOptions(columns=columns, **vars(self.options)))
        first_with: dict[str, Row] = {}

        def records() -> Iterator[Row]:
            for _, record in self:
                self.blank_rows += not any(as_text(cell).strip() for cell in as_written(record).values())
                if isinstance(record, dict) and record:
                    first_with.update(dict.fromkeys(record.keys() - first_with.keys(), record))
                    yield record

        sample = seeded_sample(records(), _SAMPLED_RECORDS)
        return list({id(record): record for record in [*sample, *first_with.values()]}.values())


def _only_inputs(columns: Mapping[str, str]) -> str | None:
    """Return `--columns` without the answers, which rows that are still to be answered do not have."""
    return columns_option({role: column for role, column in columns.items() if role not in ANSWER_NAMES}) or None


class Journal:
    """The results so far, from which a job resumes: a line of settings, then a JSON list for each chunk of rows.

    A server's answers cost money, so each also gets a line as soon as it arrives.
    """

    def __init__(self, path: Path, settings: Json) -> None:
        self.path, self.rows, self._lock = path, 0, threading.Lock()
        self.early: dict[int, Json] = {}  # results by row number, of the chunk that is not yet complete
        self._header = json.dumps({"format_version": FORMAT_VERSION, "predicting": settings}) + "\n"
        if not path.exists():
            return
        with path.open("rb+") as file:
            self._require_same(file.readline(_LONGEST_HEADER))
            end = file.tell()
            while (line := file.readline()).endswith(b"\n") and b"\0" not in line:
                self._take(json.loads(line))
                end = file.tell()
            file.truncate(end)  # a killed process may have left the last line incomplete

    def add(self, results: list[Json] | Json) -> None:
        """Save the results of the next chunk, or a single `result` with its `row`."""
        with self._lock:
            if not self.path.exists():
                write_text(self.path, self._header)
            with as_sprout_error(f"cannot write {self.path}"), self.path.open("ab") as file:
                file.write(json.dumps(results).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self._take(results)

    def _take(self, results: list[Json] | Json) -> None:
        if isinstance(results, dict):
            self.early[results["row"]] = results["result"]
        else:
            self.rows, self.early = self.rows + len(results), {}

    def __iter__(self) -> Iterator[Json]:
        with self.path.open("rb") as file:
            for line in file:
                yield from json.loads(line) if line.startswith(b"[") else ()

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

    task: Task
    sampling: Sampling
    seed: int = 0
    choices: Sequence[str] = ()
    column: str = "prediction"
    examples: Sequence[Message] = ()  # turns that go before each prompt

    def added_columns(self, result: Json) -> Row:
        """Return the cells that a row gets for its `result`."""
        value, task, parts = None, self.task, dict[str, object]()
        with suppress(UnusableRecord):
            value = parse_json(result.get("text", ""))
        if task.kind == "json":
            parts = {key: value.get(key) if isinstance(value, dict) else None for key in keys_of(task.schema or {})}
        elif task.kind == "tool_calls" or task.tools:
            lists = {key: [call[key] for call in result.get("calls", ())] for key in ("name", "arguments")}
            parts = {key: items[0] if len(items) == 1 else items or None for key, items in lists.items()}
        return {
            self.column: result.get("text"),
            **{f"{self.column}.{key}": part for key, part in parts.items()},
            "probability" if self.column == "prediction" else f"{self.column}_probability": result.get("probability"),
            f"{self.column}_cut_off": result.get("remark") == _CUT,
            f"{self.column}_invalid": result.get("invalid"),
        }


def predict(load: Callable[[], Model], requests: Requests, out: Path, job: PredictionJob) -> int:
    """Write `out`, and return its number of rows. After an interruption, the same call resumes.

    `load` returns the model. It is called only once the files have been checked.
    """
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}")
    require_replaceable_file(out, is_ours=lambda path: False, inputs=[requests.path])
    writer = TableWriter(out.suffix.lower())
    total = _survey(requests, writer, job)
    predictor = _Predictor(load(), requests, job)
    out.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(out.with_name(f".{out.name}.lock"), out):
        settings = predictor.settings()
        journal = Journal(out.with_name(f"{out.name}.partial"), settings)
        if journal.rows:
            logger.info("Resuming after row %s.", f"{journal.rows:,}")
        if isinstance(predictor.model, ServedModel):
            logger.info("Sending %s to %s.", _rows(predictor.count_unanswered(journal)), predictor.model.host)
        chunk_rows = max(_CHUNK_ROWS, job.sampling.batch_size or 0)
        with progress_bar("Predicting", total, "row", initial=journal.rows) as bar:
            for chunk in in_chunks(islice(requests, journal.rows, None), chunk_rows):
                journal.add(predictor.answer(chunk, journal, bar))
                bar.update(journal.rows - bar.n)
        if sha256_of(requests.path) != settings["the file"]:
            raise SproutError(f"{requests.path} changed while it was read; delete {journal.path} and start again")
        if not any(result.keys() & {"text", "invalid"} for result in journal):
            (first,) = (result["where"] for result in islice(journal, 1))
            journal.path.unlink()
            raise SproutError(f"{requests.path} has no usable prompt (first: {first})")
        _write(out, requests, journal, writer, job)
        if isinstance(predictor.model, ServedModel):
            _log_usage(journal)
        has_prediction = any("text" in result for result in journal)
        journal.path.unlink()
    if not has_prediction:
        raise SproutError(f"no answer fits the labels or the schema; {out} has them under {job.column}_invalid")
    return total


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _log_usage(journal: Journal) -> None:
    if counted := [result["usage"] for result in journal if "usage" in result]:
        logger.info(
            "The server counted {:,} tokens in the prompts and {:,} in the answers.".format(
                *map(sum, zip(*counted, strict=True))
            )
        )
    else:
        logger.info("The server did not say how many tokens it used.")


def _survey(requests: Requests, writer: TableWriter, job: PredictionJob) -> int:
    """Show every row to `writer`, so that it knows the column types, and return the number of rows."""
    total = 0
    with progress_bar("Reading", None, "row") as bar:
        for rows in in_chunks(requests.written(), _CHUNK_ROWS):
            writer.survey(rows)
            total += len(rows)
            bar.update(len(rows))
    writer.require_room(total)
    if taken := set(map(normalise_key, writer.types)) & set(map(normalise_key, job.added_columns({}))):
        raise SproutError(f"{requests.path} already has a column {min(taken)!r}; choose another --prediction_column")
    for line in requests.notes.lines():
        logger.warning("Note: %s", line)
    return total


def _write(out: Path, requests: Requests, journal: Journal, writer: TableWriter, job: PredictionJob) -> None:
    """Write each row with its result to `out`, and warn of the rows that have a remark."""
    from_csv = set(writer.types) if suffix_of(requests.path) == ".csv" else set()
    counts, firsts = Counter[str](), dict[str, str]()
    for result in (result for result in journal if "remark" in result):
        counts[result["remark"]] += 1
        firsts.setdefault(result["remark"], result["where"])

    marks = {f"{job.column}_cut_off": _CUT, f"{job.column}_invalid": _INVALID}
    unneeded = {name for name, remark in marks.items() if not counts[remark]}

    def added(result: Json) -> Row:
        return {name: cell for name, cell in job.added_columns(result).items() if name not in unneeded}

    for results in in_chunks(journal, _CHUNK_ROWS):
        writer.survey(list(map(added, results)))
    rows = (row | added(result) for row, result in zip(requests.written(), journal, strict=True))
    with staged_file(out) as staging:
        writer.write(staging, rows, from_csv)
        require_replaceable_file(out, is_ours=lambda path: False, inputs=())  # again, after what may be hours
    for remark, count in counts.items():
        logger.warning("Note: %s: %s (first: %s)", _rows(count), remark, firsts[remark])
    if writer.guarded:
        logger.warning(
            "Note: %d cells start with an added ', so that they open as text and not as a formula.", writer.guarded
        )


class _Predictor:
    """Has a model answer the requests, a chunk at a time."""

    def __init__(self, model: Model, requests: Requests, job: PredictionJob) -> None:
        self.model, self.requests, self.job = model, requests, job
        if isinstance(model, LocalModel):
            model.require_chat(Prompt([message("user", " ".join(job.choices) or "Hello")]))

    def settings(self) -> Json:
        """Return everything that decides the predictions, which a resume must not change."""
        flags = asdict(self.job.sampling) | {"seed": self.job.seed, "choices": self.job.choices}
        flags |= {"columns": self.requests.columns.mapping, **vars(self.requests.options)}
        flags["examples"] = text_hash(json.dumps(self.job.examples)) if self.job.examples else None
        del flags["batch_size"]
        return {
            "the file": sha256_of(self.requests.path),
            "the model": self.model.identity(),
            "the number of blank rows": self.requests.blank_rows or None,  # they shift the numbers of later rows
            **{f"--{k}": v for k, v in flags.items()},
        }

    def count_unanswered(self, journal: Journal) -> int:
        count = 0
        for number, (_, record) in islice(enumerate(self.requests), journal.rows, None):
            with suppress(UnusableRecord):
                self._prompt(record)
                count += number not in journal.early
        return count

    def _prompt(self, record: Row | UnusableRecord) -> Prompt:
        prompt = self.model.with_defaults(as_prompt(self.requests.request(record))).after(self.job.examples)
        self.model.require_usable(prompt)
        return prompt

    def answer(self, records: list[tuple[int, Row | UnusableRecord]], journal: Journal, bar: tqdm) -> list[Json]:
        """Return a result for each record of the `journal`'s next chunk. Seeds come from row numbers."""
        job, lines, results = self.job, {}, dict(journal.early)
        prompts, choice_tokens = dict[int, Prompt](), []
        for number, (line, record) in enumerate(records, journal.rows):
            lines[number] = line
            try:
                if number not in results:
                    choice_tokens += self._tokenize_choices(prompt := self._prompt(record))
                    prompts[number] = prompt
            except UnusableRecord as problem:
                results[number] = {"remark": "no prediction", "where": f"line {line}: {problem.cause}"}

        def keep(number: int, answer: Answer) -> None:
            journal.add({"row": number, "result": _result(answer)})

        if job.choices:
            predictions = self._choose(choice_tokens)
        else:
            answer = partial(self.model.answer, keep=keep) if isinstance(self.model, ServedModel) else self.model.answer
            predictions = list(map(_result, answer(list(prompts.values()), job.sampling, job.seed, list(prompts), bar)))
        results |= dict(zip(prompts, predictions, strict=True))
        return [({"where": f"line {line}"} if "remark" in results[n] else {}) | results[n] for n, line in lines.items()]

    def _tokenize_choices(self, prompt: Prompt) -> list[tuple[list[int], list[int]]]:
        """Return the prompt's tokens and each choice's, with its stop token, exactly as training would have them."""
        pairs = []
        for choice in self.job.choices:
            row = prompt.row(completion=[message("assistant", choice)])
            tokens = cast(LocalModel, self.model).row_tokenizer.row(row)[-1]
            ids = tokens.ids.tolist()
            start = len(ids) - int(tokens.weights[::-1].argmin())  # after the last token that is not trained on
            pairs.append((ids[:start], ids[start:]))
        return pairs

    def _choose(self, pairs: list[tuple[list[int], list[int]]]) -> list[Json]:
        """Return the likeliest choice for each prompt, with its probability among the choices."""
        choices = self.job.choices
        prompts, continuations = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        logprobs = continuation_logprobs(
            cast(LocalModel, self.model).model, prompts, continuations, self.job.sampling.batch_size
        )
        probabilities, best = torch.tensor(logprobs).view(-1, len(choices)).softmax(1).max(1)
        return [
            {"text": choices[index], "probability": round(probability, 6)}
            for index, probability in zip(best.tolist(), probabilities.tolist(), strict=True)
        ]


def _result(answer: Answer) -> Json:
    usage = {"usage": answer.usage} if answer.usage else {}
    if answer.ended and not answer.is_valid:
        return usage | {"invalid": answer.text, "remark": _INVALID}
    probability = answer.probability and float(f"{answer.probability:.4g}")
    result = usage | {"text": answer.prediction, "probability": probability, "calls": answer.calls}
    return result if answer.ended else result | {"remark": _CUT}
