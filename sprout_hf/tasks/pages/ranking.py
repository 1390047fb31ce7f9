"""Order a file's rows for review: first those whose answer a model disputes, and then the least certain."""

import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from sprout_hf.data.columns import require_trained_layout
from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.engine.forward import score
from sprout_hf.engine.sampler import Sampling
from sprout_hf.storage import Json
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.columns import can_open, choose_columns
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.reading import read_rows
from sprout_hf.tasks.definition.stated import StatedTask, TaskDataOptions
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.journal import Journal
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt, fitting
from sprout_hf.tasks.runs.trained_rows import TrainedRows
from sprout_hf.tasks.scoring.answers import is_right, kind_of, score_answer
from sprout_hf.tasks.scoring.classifier import cross_validate
from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.display import progress_bar
from sprout_hf.utils.sampling import text_hash

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128


@dataclass(frozen=True)
class ReviewRow:
    prompt: Prompt
    answer: str | None  # the file's
    prediction: str
    probability: float  # of the prediction
    ended: bool  # false if the prediction was cut off
    rank_score: float  # the probability of the file's answer or else the prediction, times that of any classifier
    is_disputed: bool
    second_opinion: str | None = None  # the label from a classifier that has not seen the row


def read_review_rows(name: str, options: TaskDataOptions, task: Task) -> list[Prompt]:
    """Read every row. Without `--columns`, try those of training, and then those without the answer."""
    stated = StatedTask(options)

    @cache
    def open_file(choice: str | None) -> OpenData:
        # As for a reward, a row is kept even if it has no answer.
        return open_data([name], "rewards", replace(options, columns=choice, validation_fraction=0))

    chosen = choose_columns(options.columns, task.columns, partial(can_open, open_file), answers="optional")
    data = open_file(chosen.option)
    stated.tags = find_tags(data, None, task) if task.tags else []
    prompts = list(map(as_prompt, read_rows(data, stated, "train")))
    if not data.columns.mapping:
        require_trained_layout(name, [prompt.instruction for prompt in prompts], task.columns)
    return prompts


def rank_rows(
    prompts: Sequence[Prompt], name: str, model: LocalModel, sampling: Sampling, beside: Path
) -> list[ReviewRow]:
    """Return the rows in the order of review. The predictions are kept in a hidden file `beside` the corrections."""
    prompts = fitting(list(map(model.with_defaults, prompts)), model.model, model.tokenizer, model.task)
    conversations = [prompt.row_with_answer for prompt in prompts]
    answers = list(map(reference_of, conversations))
    key = text_hash(json.dumps([model.identity(), asdict(sampling), conversations]))
    beside.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(beside.with_name(f".{beside.stem}-{key:x}.predictions"), {})
    with progress_bar("Predicting", len(prompts), "row", initial=journal.rows) as bar:
        for numbers in in_chunks(range(journal.rows, len(prompts)), _CHUNK_ROWS):
            written = model.answer([prompts[number] for number in numbers], sampling, 0, numbers, bar)
            pairs = zip(numbers, written, strict=True)
            journal.add([_result(model, prompts[n], own) for n, own in pairs])
    kind = kind_of(conversations, model.task)
    rows = []
    for prompt, answer, result in zip(prompts, answers, journal, strict=True):
        is_disputed = bool(answer and not is_right(score_answer(result["prediction"], answer, kind), kind))
        rows.append(ReviewRow(prompt, answer, **result, is_disputed=is_disputed))

    trained = TrainedRows.of(name)
    if kind.labels and (not trained.is_complete or any(row in trained for row in conversations)):
        # A model may have learnt a wrong label by heart, so a classifier that has not seen the row is asked too.
        logger.info("The model was trained on rows of this file, so a cross-validated classifier checks them too.")
        labelled = [number for number, answer in enumerate(answers) if answer]
        opinions = cross_validate([conversations[number] for number in labelled])
        for number, (label, probability) in zip(labelled, opinions, strict=True):
            rows[number] = _with_second_opinion(rows[number], label, probability)
    return sorted(rows, key=lambda row: (not row.is_disputed, row.rank_score))


def _with_second_opinion(row: ReviewRow, label: str, probability: float) -> ReviewRow:
    """Add a classifier's `label`, and the `probability` that it gives the file's answer."""
    is_disputed = row.is_disputed or label != row.answer
    return replace(row, rank_score=row.rank_score * probability, is_disputed=is_disputed, second_opinion=label)


def _result(model: LocalModel, prompt: Prompt, answer: Answer) -> Json:
    prediction, probability = answer.prediction, answer.probability or 0.0
    row, rank_score = model.shortened(prompt).row_with_answer, probability
    if reference_of(row) not in (None, prediction):
        with suppress(UnusableRecord):  # an answer that is too long for the model
            (logprobs,) = score(model.model, [model.row_tokenizer.row(row)[-1].sequence()], None)
            rank_score = math.exp(logprobs.sum())
    return {"prediction": prediction, "probability": probability, "ended": answer.ended, "rank_score": rank_score}
