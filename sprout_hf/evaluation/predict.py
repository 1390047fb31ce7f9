"""Answer every row of a file, and write the rows out again with their predictions. A stopped job goes on."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from sprout_hf.data.arrow import SUFFIXES, TableWriter, in_chunks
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
from sprout_hf.data.recognition import Columns, guess_prompt_column, without_thought
from sprout_hf.data.records import Fields, Note, Notes, Row, Unusable, as_text, as_written, normal_key, strings_in
from sprout_hf.data.settings import DataOptions, FileOptions
from sprout_hf.data.sources import file_source, suffix_of
from sprout_hf.display import progress_bar
from sprout_hf.engine.sampler import Sampling, continuation_logprobs
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.prompts import Prompt, as_prompt, write_answers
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

_SHOWN_CELLS = 200  # of each column, to suggest one as the prompt
_INPUTS = (*PROMPTS, *CONVERSATIONS, *CONTEXTS, *SYSTEMS, *TEMPLATE_COLUMNS, "history")

_LONGEST_HEADER = 1 << 20

_CHUNK_ROWS = 128  # answered between two saves
_CUT = "the answer did not end, and is cut off"


class _RequestOptions(DataOptions):
    for_predictions = True


class Requests:
    def __init__(self, path: Path, columns: str | None, options: FileOptions, trained: Mapping[str, str]) -> None:
        """Without `columns`, those that the model was `trained` on are read, if the file has them."""
        if not path.is_file():
            raise SproutError(f"{path} is a folder; name one file in it" if path.is_dir() else f"{path}: no such file")
        self.path, self.notes, self.options = path, Notes(), options
        inputs = ",".join(f"{ours}={theirs}" for ours, theirs in trained.items() if ours in _INPUTS)
        if not columns and inputs and set(Columns(inputs).mapping.values()) <= self._open(inputs).keys():
            columns = inputs
            self.notes.general.append(f"read with --columns {inputs}, as in training")
        self.notes = Notes(self.notes.general)
        found = self._open(columns)
        options.require_use(self._source.settings)
        if not found:
            raise SproutError(f"{path} has no rows")
        keys = ", ".join(islice(found, 20))
        if absent := [column for column in self.columns.mapping.values() if column not in found]:
            raise SproutError(f"{path} has no column {absent[0]!r}; its keys are: {keys}")
        if not self.columns.rename(found)[0].keys() & REQUEST_KEYS:
            raise SproutError(f"{path} has no prompt among {keys}; name it with --columns {guess_prompt_column(found)}")

    def __iter__(self) -> Iterator[tuple[int, Row | Unusable]]:
        for record in self._source.read(self.columns.known):
            if isinstance(record.value, Note):
                self.notes.add_to_file(record.file, record.value)
            else:
                yield record.line, record.value

    def written(self) -> Iterator[Row]:
        return (as_written(record) for _, record in self)

    def request(self, record: Row | Unusable) -> Row:
        """Its `prompt`, with any tools and the like."""
        if isinstance(record, Unusable):
            raise record
        return read_request(Fields(self.columns.rename(record)[0], set()))

    def _open(self, columns: str | None) -> dict[str, list[object]]:
        """Every column of the file, each with a few of its cells."""
        self.columns, found = Columns(columns), dict[str, list[object]]()
        self.blank_rows = 0
        self._source = file_source(self.path, _RequestOptions(columns=columns, **vars(self.options)))
        for _, record in self:
            self.blank_rows += not any(as_text(cell).strip() for cell in as_written(record).values())
            for key, value in record.items() if isinstance(record, dict) else ():
                if len(cells := found.setdefault(key, [])) < _SHOWN_CELLS:
                    cells.append(value)
        return found


class Journal:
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
            file.truncate(end)  # a kill may have torn the last line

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
        if changed := [
            name for name, value in json.loads(self._header)["predicting"].items() if saved.get(name) != value
        ]:
            raise SproutError(f"cannot resume {self.path}: {', '.join(changed)} changed; delete it to start again")


@dataclass(frozen=True)
class Predicting:
    sampling: Sampling
    seed: int = 0
    choices: Sequence[str] = ()
    column: str = "prediction"

    @property
    def added_columns(self) -> list[str]:
        probability = "probability" if self.column == "prediction" else f"{self.column}_probability"
        return [self.column, probability if self.choices else f"{self.column}_cut_off"]


def predict(name: str, requests: Requests, out: Path, job: Predicting, device_options: DeviceOptions) -> int:
    """Write `out`, and return its number of rows. The same call goes on after a stop."""
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}")
    require_replaceable_file(out, is_ours=lambda path: False, inputs=[requests.path])
    writer = TableWriter(out.suffix.lower())
    total = _survey(requests, writer, job)
    predictor = _Predictor(name, requests, job, device_options)
    out.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(out.with_name(f".{out.name}.lock"), out):
        journal = Journal(out.with_name(f"{out.name}.partial"), settings := predictor.settings())
        if journal.rows:
            logger.info("Resuming after row %s.", f"{journal.rows:,}")
        with progress_bar("Predicting", total, "row", initial=journal.rows) as bar:
            for chunk in in_chunks(
                islice(requests, journal.rows, None), max(_CHUNK_ROWS, job.sampling.batch_size or 0)
            ):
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


def _survey(requests: Requests, writer: TableWriter, job: Predicting) -> int:
    total = 0
    with progress_bar("Reading", None, "row") as bar:
        for rows in in_chunks(requests.written(), _CHUNK_ROWS):
            writer.survey(rows)
            total += len(rows)
            bar.update(len(rows))
    if taken := set(map(normal_key, writer.types)) & set(map(normal_key, job.added_columns)):
        raise SproutError(f"{requests.path} already has a column {min(taken)!r}; choose another --prediction_column")
    for line in requests.notes.lines():
        logger.warning("Note: %s", line)
    return total


def _write(out: Path, requests: Requests, journal: Journal, writer: TableWriter, job: Predicting) -> None:
    from_csv = set(writer.types) if suffix_of(requests.path) == ".csv" else set()
    # Only a file with an answer that was cut off gets the column that marks those.
    added = job.added_columns[: 1 + (bool(job.choices) or any(result.get("remark") == _CUT for result in journal))]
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
    def __init__(self, name: str, requests: Requests, job: Predicting, device_options: DeviceOptions) -> None:
        self.requests, self.job = requests, job
        self.model, self.tokenizer = load_on_device(name, device_options)
        self.row_tokenizer = row_tokenizer_of(self.model, self.tokenizer)
        self.row_tokenizer.prompt([message("user", " ".join(job.choices) or "Hello")])  # refused now, if at all

    def settings(self) -> Json:
        """All that decides the predictions."""
        flags = asdict(self.job.sampling) | {"seed": self.job.seed, "choices": self.job.choices}
        flags |= {"columns": self.requests.columns.mapping, **vars(self.requests.options)}
        del flags["batch_size"]
        model = [weights_hash(self.model), self.tokenizer.chat_template]
        return {
            "the file": sha256_of(self.requests.path),
            "the model": model,
            "the number of blank rows": self.requests.blank_rows or None,  # they shift the places of all that follow
            **{f"--{k}": v for k, v in flags.items()},
        }

    def answer(self, records: list[tuple[int, Row | Unusable]], first: int, bar: tqdm) -> list[Json]:
        results: list[Json] = [{} for _ in records]
        job, prompts, sides = self.job, {}, []
        for place, (line, record) in enumerate(records):
            try:
                sides += self._sides(prompt := self._prompt(record))
                prompts[place] = prompt
            except Unusable as problem:
                results[place] = {"remark": "no prediction", "where": f"line {line}: {problem.cause}"}
        if job.choices:
            found = self._choose(sides)
        else:
            asked = (list(prompts.values()), job.sampling, job.seed)
            written = write_answers(
                self.model, self.tokenizer, *asked, numbers=[first + place for place in prompts], bar=bar
            )
            found = [
                {"text": without_thought(own.text)} | ({} if own.ended else {"remark": _CUT}) for (own,) in written
            ]
        for place, result in zip(prompts, found, strict=True):
            results[place] = result | ({"where": f"line {records[place][0]}"} if "remark" in result else {})
        return results

    def _prompt(self, record: Row | Unusable) -> Prompt:
        row, row_tokenizer = self.requests.request(record), self.row_tokenizer
        row_tokenizer.check("\n".join(strings_in(row)))
        length = len(row_tokenizer.text(row_tokenizer.chat.prompt(row["prompt"], row)))
        if length >= row_tokenizer.max_length:
            raise Unusable(f"its {length:,} tokens fill the context")
        return as_prompt(row)

    def _sides(self, prompt: Prompt) -> list[tuple[list[int], list[int]]]:
        """The prompt's tokens and each choice's, with its stop token, just as they would be trained."""
        rows = (
            self.row_tokenizer.row(prompt.row(completion=[message("assistant", own)]))[-1] for own in self.job.choices
        )
        starts = ((own.ids.tolist(), len(own.ids) - int(own.weights[::-1].argmin())) for own in rows)
        return [(ids[:start], ids[start:]) for ids, start in starts]

    def _choose(self, sides: list[tuple[list[int], list[int]]]) -> list[Json]:
        choices = self.job.choices
        logprobs = continuation_logprobs(
            self.model, [own[0] for own in sides], [own[1] for own in sides], self.job.sampling.batch_size
        )
        shares, best = torch.tensor(logprobs).view(-1, len(choices)).softmax(1).max(1)
        return [
            {"text": choices[index], "probability": round(share, 6)}
            for index, share in zip(best.tolist(), shares.tolist(), strict=True)
        ]
