"""Answer every row of a file, and keep the results in a journal, from which a stopped job resumes."""

import json
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from itertools import islice

from tqdm import tqdm

from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.inference.journal import Journal
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.predictor import Predictor
from sprout_hf.tasks.inference.prompts import INPUT_WAS_CUT, Answer, Prompt
from sprout_hf.tasks.inference.served import ServedModel
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.display import counted, progress_bar
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.sampling import text_hash

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128  # a server is asked for this many rows at a time
LOCAL_CHUNK_ROWS = 512  # the journal is saved after this many rows; fewer would leave the last batches short of rows
CUT = "the answer did not end, and is cut off"
INVALID = "no prediction, since the answer does not fit the labels or the schema"
REFUSED = "no prediction, since the server gave no answer"

Record = tuple[int, Row | UnusableRecord]  # with its line in the file


class PredictionJob:
    """Has a predictor answer all rows of `data`, a chunk at a time. Building one only checks the rows."""

    def __init__(self, predictor: Predictor, data: NameOrData) -> None:
        self.predictor, self.requests = predictor, predictor.requests(data)
        self.task, self.column = predictor.task, predictor.options.prediction_column
        self.probability_column = "probability" if self.column == "prediction" else f"{self.column}_probability"

    @property
    def model(self) -> LocalModel | ServedModel:
        return self.predictor.model

    def settings(self) -> Json:
        """Return everything that decides the predictions, which a resume must not change."""
        predictor = self.predictor
        flags = asdict(predictor.sampling) | {"seed": predictor.options.seed, "choices": predictor.choices}
        flags |= {"columns": self.requests.columns.mapping, **vars(self.requests.options)}
        flags["examples"] = text_hash(json.dumps(predictor.examples)) if predictor.examples else None
        flags["reasoning_effort"] = predictor.options.reasoning_effort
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
        least = _CHUNK_ROWS if isinstance(self.model, ServedModel) else LOCAL_CHUNK_ROWS
        chunk_rows = max(least, self.predictor.sampling.batch_size or 0)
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
                self.predictor.prompt(self.requests, record)
                count += number not in journal.single_results
        return count

    def _answer(self, records: dict[int, Record], journal: Journal, bar: tqdm) -> list[Json]:
        """Return a result for each of the numbered `records`."""
        if isinstance(self.model, ServedModel):
            return self._ask_server(self.model, records, journal, bar)
        return self.answer_locally(records, bar)

    def answer_locally(self, records: dict[int, Record], bar: tqdm) -> list[Json]:
        outcomes = self.predictor.answer(self.requests, {number: row for number, (_, row) in records.items()}, bar)
        digits = 6 if self.predictor.choices else 4  # a share among choices is often very close to 1
        return [_result(outcomes[number], line, digits) for number, (line, _) in records.items()]

    def _ask_server(self, model: ServedModel, records: dict[int, Record], journal: Journal, bar: tqdm) -> list[Json]:
        """Ask only for the rows that have no answer yet, and save each answer as it arrives."""
        refused_before = set(journal.refused)
        results = {number: result for number, result in journal.single_results.items() if number not in refused_before}
        prompts: dict[int, Prompt] = {}
        for number in sorted(records.keys() - results.keys()):
            line, record = records[number]
            try:
                prompts[number] = self.predictor.prompt(self.requests, record)
            except UnusableRecord as problem:
                results[number] = _result(problem, line)

        def keep(number: int, answer: Answer) -> None:
            results[number] = _result(answer, records[number][0])
            journal.add({"row": number, "result": results[number]})
            bar.update()

        model.ask_all(prompts, self.predictor.sampling, self.predictor.options.seed, keep, refused_before)
        return [results[number] for number in records]


def _require_a_valid_answer(results: list[Json]) -> None:
    """Stop paying a server whose answers to a whole chunk do not fit. A resume goes on with the next chunk."""
    invalid = [result["invalid"] for result in results if "invalid" in result]
    if 2 * len(invalid) > len(results) and not any("text" in result for result in results):
        raise SproutError(
            f"none of {len(invalid)} answers fits the labels or the schema (first: {invalid[0][:80]!r}); "
            "try another model, or run this again to go on"
        )


def _result(answer: Answer | UnusableRecord, line: int, digits: int = 4) -> Json:
    """Return what the journal keeps for the row in this `line`. A result with a remark says where its row is."""
    if isinstance(answer, UnusableRecord):
        return {"remark": "no prediction", "where": f"line {line}: {answer.cause}"}
    usage = {"usage": answer.usage} if answer.usage else {}
    if answer.refusal:
        return usage | {"refusal": answer.refusal, "remark": REFUSED, "where": f"line {line}: {answer.refusal}"}
    if answer.ended and not answer.is_valid:
        return usage | {"invalid": answer.prediction, "remark": INVALID, "where": f"line {line}"}
    probability = answer.probability and float(f"{answer.probability:.{digits}g}")
    result = usage | {"text": answer.prediction, "probability": probability, "calls": answer.calls}
    if answer.input_cut:
        result["input_cut"] = True
    return result if answer.ended else result | {"remark": CUT, "where": f"line {line}"}


def _log_usage(journal: Journal) -> None:
    usages = [result["usage"] for result in journal if "usage" in result]
    if usages:
        asked, answered = (f"{sum(tokens):,}" for tokens in zip(*usages, strict=True))
        logger.info("The server counted %s tokens in the prompts and %s in the answers.", asked, answered)
    else:
        logger.info("The server did not say how many tokens it used.")


def _warn_of_remarks(journal: Journal) -> None:
    counts: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for result in journal:
        if "remark" in result:
            counts[result["remark"]] += 1
            firsts.setdefault(result["remark"], result["where"])
    cut = sum("input_cut" in result for result in journal)
    if cut:
        logger.warning("Note: %s: %s", counted(cut, "row"), INPUT_WAS_CUT)
    for remark, count in counts.items():
        logger.warning("Note: %s: %s (first: %s)", counted(count, "row"), remark, firsts[remark])
