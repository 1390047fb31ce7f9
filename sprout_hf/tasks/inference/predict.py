"""Answer every row of a file, and write the rows out again with their predictions. A stopped job can be resumed."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import cast

import torch
from tqdm import tqdm

from sprout_hf.data.readers.text_files import suffix_of
from sprout_hf.data.records import normalise_key, parse_json
from sprout_hf.engine.sampler import continuation_logprobs
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json, sha256_of, staged_file
from sprout_hf.tasks.definition.schemas import keys_of
from sprout_hf.tasks.inference.jobs import PredictionJob
from sprout_hf.tasks.inference.journal import Journal, has_written
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt
from sprout_hf.tasks.inference.served import ServedModel
from sprout_hf.tasks.inference.tables import SUFFIXES, TableWriter
from sprout_hf.tokenization.rows import Row, UnusableRecord, message
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.display import counted, progress_bar
from sprout_hf.utils.outputs import one_writer, require_replaceable_file
from sprout_hf.utils.sampling import text_hash

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128  # a server is asked for this many rows at a time
_LOCAL_CHUNK_ROWS = 512  # the journal is saved after this many rows; fewer would leave the last batches short of rows
_CUT = "the answer did not end, and is cut off"
_INVALID = "no prediction, since the answer does not fit the labels or the schema"
_REFUSED = "no prediction, since the server gave no answer"

Record = tuple[int, Row | UnusableRecord]  # with its line in the file


def added_columns(job: PredictionJob, result: Json) -> Row:
    """Return the cells that a row gets for its `result`."""
    task = job.task
    parts: Row = {}
    value = None
    with suppress(UnusableRecord):
        value = parse_json(result.get("text", ""))
    if task.kind == "json":
        parts = {key: value.get(key) if isinstance(value, dict) else None for key in keys_of(task.schema or {})}
    elif task.kind == "tool_calls" or task.tools:
        lists = {key: [call[key] for call in result.get("calls", ())] for key in ("name", "arguments")}
        parts = {key: items[0] if len(items) == 1 else items or None for key, items in lists.items()}
    return {
        job.column: result.get("text"),
        **{f"{job.column}.{key}": part for key, part in parts.items()},
        "probability" if job.column == "prediction" else f"{job.column}_probability": result.get("probability"),
        f"{job.column}_cut_off": result.get("remark") == _CUT,
        f"{job.column}_invalid": result.get("invalid"),
        f"{job.column}_refusal": result.get("refusal"),
    }


def predict_file(job: PredictionJob, out: Path) -> int:
    """Write `out`, and return its number of rows. The same call resumes, and asks again for any refused rows."""
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}")
    requests, writer = job.requests, TableWriter(out.suffix.lower())
    journal_path = out.with_name(f"{out.name}.partial")
    require_replaceable_file(out, is_ours=lambda path: has_written(journal_path, path), inputs=[requests.path])
    total = survey(job, writer)
    predictor = Predictor(job.load(), job)
    out.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(out.with_name(f".{out.name}.lock"), out):
        settings = predictor.settings()
        journal = Journal(journal_path, settings)
        predictor.complete(journal, total)
        if requests.sha256() != settings["the file"]:
            raise SproutError(f"{requests.path} changed while it was read; delete {journal.path} and start again")
        _write(out, job, journal, writer)
        has_prediction = any("text" in result for result in journal)
        if not journal.refused:
            journal.path.unlink()
    if not has_prediction:
        raise SproutError(f"every answer failed the labels or the schema; see the column {job.column}_invalid in {out}")
    return total


def _log_usage(journal: Journal) -> None:
    usages = [result["usage"] for result in journal if "usage" in result]
    if usages:
        asked, answered = (f"{sum(tokens):,}" for tokens in zip(*usages, strict=True))
        logger.info("The server counted %s tokens in the prompts and %s in the answers.", asked, answered)
    else:
        logger.info("The server did not say how many tokens it used.")


def survey(job: PredictionJob, writer: TableWriter) -> int:
    """Show every row to `writer`, so that it knows the column types, and return the number of rows."""
    requests, total = job.requests, 0
    with progress_bar("Reading", None, "row") as bar:
        for rows in in_chunks(requests.written(), _CHUNK_ROWS):
            writer.survey(rows)
            total += len(rows)
            bar.update(len(rows))
    writer.require_room(total)
    taken = set(map(normalise_key, writer.types)) & set(map(normalise_key, added_columns(job, {})))
    if taken:
        raise SproutError(f"{requests.path} already has a column {min(taken)!r}; choose another --prediction_column")
    for line in requests.notes.lines():
        logger.warning("Note: %s", line)
    return total


def added_rows(job: PredictionJob, journal: Journal) -> Iterator[Row]:
    """Yield the cells that each row gets. A column that marks a problem is left out if no row has that problem."""
    remarks = {result.get("remark") for result in journal}
    marks = {f"{job.column}_cut_off": _CUT, f"{job.column}_invalid": _INVALID, f"{job.column}_refusal": _REFUSED}
    unneeded = {name for name, remark in marks.items() if remark not in remarks}
    for result in journal:
        yield {name: cell for name, cell in added_columns(job, result).items() if name not in unneeded}


def _warn_of_remarks(journal: Journal) -> None:
    counts: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for result in journal:
        if "remark" in result:
            counts[result["remark"]] += 1
            firsts.setdefault(result["remark"], result["where"])
    for remark, count in counts.items():
        logger.warning("Note: %s: %s (first: %s)", counted(count, "row"), remark, firsts[remark])


def _write(out: Path, job: PredictionJob, journal: Journal, writer: TableWriter) -> None:
    from_csv = set(writer.types) if suffix_of(job.requests.path) == ".csv" else set()
    for cells in in_chunks(added_rows(job, journal), _CHUNK_ROWS):
        writer.survey(cells)
    rows = (row | cells for row, cells in zip(job.requests.written(), added_rows(job, journal), strict=True))
    with staged_file(out) as staging:
        writer.write(staging, rows, from_csv)
        # This is checked again, after what may be hours.
        require_replaceable_file(out, is_ours=lambda path: has_written(journal.path, path), inputs=())
        if journal.refused:
            journal.add({"written": sha256_of(staging)})
    if writer.guarded:
        logger.warning(
            "Note: %d cells start with an added ', so that they open as text and not as a formula.", writer.guarded
        )


class Predictor:
    """Has a model answer the requests, a chunk at a time."""

    def __init__(self, model: LocalModel | ServedModel, job: PredictionJob) -> None:
        self.model, self.requests, self.job = model, job.requests, job
        if isinstance(model, LocalModel):
            model.require_chat(Prompt([message("user", " ".join(job.choices) or "Hello")]))

    def settings(self) -> Json:
        """Return everything that decides the predictions, which a resume must not change."""
        flags = asdict(self.job.sampling) | {"seed": self.job.options.seed, "choices": self.job.choices}
        flags |= {"columns": self.requests.columns.mapping, **vars(self.requests.options)}
        flags["examples"] = text_hash(json.dumps(self.job.examples)) if self.job.examples else None
        flags["reasoning_effort"] = self.job.options.reasoning_effort
        del flags["batch_size"]
        return {
            "the file": self.requests.sha256(),
            "the model": self.model.identity(),
            "the number of blank rows": self.requests.blank_rows or None,  # they shift the numbers of later rows
            **{f"--{k}": v for k, v in flags.items()},
        }

    def complete(self, journal: Journal, total: int) -> None:
        """Answer those of the `total` rows that the `journal` lacks, and warn of any that have a remark."""
        if 0 < journal.rows < total:
            logger.info("Resuming after row %s.", f"{journal.rows:,}")
        if isinstance(self.model, ServedModel):
            logger.info("Sending %s to %s.", counted(self._count_unanswered(journal), "row"), self.model.host)
        least = _CHUNK_ROWS if isinstance(self.model, ServedModel) else _LOCAL_CHUNK_ROWS
        chunk_rows = max(least, self.job.sampling.batch_size or 0)
        to_ask_again = {number for number in journal.refused if number < journal.rows}
        with progress_bar("Predicting", total, "row", initial=journal.rows - len(to_ask_again)) as bar:
            for chunk in in_chunks(islice(enumerate(self.requests), journal.rows, None), chunk_rows):
                results = self._answer(dict(chunk), journal, bar)
                journal.add(results)
                bar.update(journal.rows - len(to_ask_again) - bar.n)
                if journal.rows < total:
                    _require_a_valid_answer(results)
            if to_ask_again:
                again = (numbered for numbered in enumerate(self.requests) if numbered[0] in to_ask_again)
                for chunk in in_chunks(again, chunk_rows):
                    self._answer(dict(chunk), journal, bar)  # a server's answers are saved as they arrive
        self._require_an_answer(journal)
        _warn_of_remarks(journal)
        if isinstance(self.model, ServedModel):
            _log_usage(journal)
        if journal.refused:
            rows = counted(len(journal.refused), "row")
            logger.warning(
                "Note: run this again to ask only for %s without an answer, or delete %s.", rows, journal.path
            )

    def _require_an_answer(self, journal: Journal) -> None:
        if any(result.keys() & {"text", "invalid"} for result in journal):
            return
        first = next((result for result in journal if "refusal" in result), None) or next(iter(journal))
        journal.path.unlink()
        if "refusal" in first:
            raise SproutError(f"the server answered no row (first: {first['where']})")
        raise SproutError(f"{self.requests.path} has no usable prompt (first: {first['where']})")

    def _count_unanswered(self, journal: Journal) -> int:
        count = len(journal.refused)
        for number, (_, record) in islice(enumerate(self.requests), journal.rows, None):
            with suppress(UnusableRecord):
                self._prompt(record)
                count += number not in journal.single_results
        return count

    def _prompt(self, record: Row | UnusableRecord) -> Prompt:
        prompt = self.model.with_defaults(as_prompt(self.requests.request(record))).after(self.job.examples)
        self.model.require_usable(prompt)
        return prompt

    def _answer(self, records: dict[int, Record], journal: Journal, bar: tqdm) -> list[Json]:
        """Return a result for each of the numbered `records`. Seeds come from those numbers."""
        job, refused_before = self.job, set(journal.refused)
        results = {number: result for number, result in journal.single_results.items() if number not in refused_before}
        prompts: dict[int, Prompt] = {}
        choice_tokens = []
        for number, (line, record) in records.items():
            try:
                if number not in results:
                    prompt = self._prompt(record)
                    choice_tokens += self._tokenize_choices(prompt)
                    prompts[number] = prompt
            except UnusableRecord as problem:
                results[number] = {"remark": "no prediction", "where": f"line {line}: {problem.cause}"}

        def keep(number: int, answer: Answer) -> None:
            results[number] = _located(_result(answer), records[number][0])
            journal.add({"row": number, "result": results[number]})
            bar.update()

        if job.choices:
            results.update(zip(prompts, self._choose(choice_tokens), strict=True))
        elif isinstance(self.model, ServedModel):
            self.model.ask_all(prompts, job.sampling, job.options.seed, keep, refused_before)
        else:
            answers = self.model.answer(list(prompts.values()), job.sampling, job.options.seed, list(prompts), bar)
            results.update(zip(prompts, map(_result, answers), strict=True))
        return [_located(results[number], line) for number, (line, _) in records.items()]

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


def _require_a_valid_answer(results: list[Json]) -> None:
    """Stop paying a server whose answers to a whole chunk do not fit. A resume goes on with the next chunk."""
    invalid = [result["invalid"] for result in results if "invalid" in result]
    if 2 * len(invalid) > len(results) and not any("text" in result for result in results):
        raise SproutError(
            f"none of {len(invalid)} answers fits the labels or the schema (first: {invalid[0][:80]!r}); "
            "try another model, or run this again to go on"
        )


def _located(result: Json, line: int) -> Json:
    """Say where the row of a result with a remark is."""
    if "remark" not in result or "where" in result:
        return result
    return result | {"where": f"line {line}: {result['refusal']}" if "refusal" in result else f"line {line}"}


def _result(answer: Answer) -> Json:
    usage = {"usage": answer.usage} if answer.usage else {}
    if answer.refusal:
        return usage | {"refusal": answer.refusal, "remark": _REFUSED}
    if answer.ended and not answer.is_valid:
        return usage | {"invalid": answer.prediction, "remark": _INVALID}
    probability = answer.probability and float(f"{answer.probability:.4g}")
    result = usage | {"text": answer.prediction, "probability": probability, "calls": answer.calls}
    return result if answer.ended else result | {"remark": _CUT}
