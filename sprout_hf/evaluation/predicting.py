"""Answer every row of a file, and write the rows out again with their predictions."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from sprout_hf.data.answers import without_thought
from sprout_hf.data.files import suffix_of
from sprout_hf.data.messages import message
from sprout_hf.data.records import Row, Unusable, normal_key
from sprout_hf.data.requests import Requests
from sprout_hf.data.values import strings_in
from sprout_hf.data.writers import SUFFIXES, TableWriter, in_chunks
from sprout_hf.engine.sampler import Sampling, continuation_logprobs
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.journal import Journal
from sprout_hf.evaluation.prompts import Prompt, as_prompt, write_answers
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import encoder_of, load_placed, weights_hash
from sprout_hf.outputs import one_writer, require_replaceable_file
from sprout_hf.progress import progress_bar
from sprout_hf.storage import Json, sha256_of, staged_file

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128  # answered between two saves
_CUT = "the answer did not end, and is cut off"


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


def predict(name: str, requests: Requests, out: Path, job: Predicting, placement: Placement) -> int:
    """Write `out`, and return its number of rows. The same call goes on after a stop."""
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}")
    require_replaceable_file(out, is_ours=lambda path: False, inputs=[requests.path])
    writer = TableWriter(out.suffix.lower())
    total = _survey(requests, writer, job)
    predictor = _Predictor(name, requests, job, placement)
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
    def __init__(self, name: str, requests: Requests, job: Predicting, placement: Placement) -> None:
        self.requests, self.job = requests, job
        self.model, self.tokenizer = load_placed(name, placement)
        self.encoder = encoder_of(self.model, self.tokenizer)
        self.encoder.prompt([message("user", " ".join(job.choices) or "Hello")])  # refused now, if at all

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
        row, encoder = self.requests.request(record), self.encoder
        encoder.check("\n".join(strings_in(row)))
        length = len(encoder.text(encoder.chat.prompt(row["prompt"], row)))
        if length >= encoder.max_length:
            raise Unusable(f"its {length:,} tokens fill the context")
        return as_prompt(row)

    def _sides(self, prompt: Prompt) -> list[tuple[list[int], list[int]]]:
        """The prompt's tokens and each choice's, with its stop token, just as they would be trained."""
        rows = (self.encoder.row(prompt.row(completion=[message("assistant", own)]))[-1] for own in self.job.choices)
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
