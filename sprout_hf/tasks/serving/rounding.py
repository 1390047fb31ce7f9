"""Measure what rounding the weights costs: answer unseen prompts with a GGUF file's weights, and with float32."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.data.columns import require_trained_layout
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.reading import read_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.evaluation.options import SuiteOptions
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Answer, as_prompt
from sprout_hf.tasks.runs.held_out import as_chats, rows_to_score
from sprout_hf.tasks.runs.trained_rows import TrainedRows, load_held_out_rows
from sprout_hf.tasks.scoring.answers import SCORE_NAMES, kind_of, main_score, score_predictions
from sprout_hf.tasks.scoring.edits import inputs_of
from sprout_hf.tasks.scoring.intervals import format_estimate
from sprout_hf.tokenization.rows import Row, each_turn
from sprout_hf.utils.display import counted, format_table
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.sampling import seeded_sample

logger = logging.getLogger(__name__)

FEWEST_PROMPTS, LEAST_AGREEMENT = 100, 0.95  # what a type needs for `--outtype auto` to take it
_MOST_PROMPTS = 500


@dataclass(frozen=True)
class Measurement:
    """How the weights of one type answer."""

    outtype: str
    size: int  # in bytes
    predictions: list[str]


class RoundingCheck:
    """Holds float32's answers to `rows`, and a measurement for each type that has been tried."""

    def __init__(self, rows: Sequence[Row], task: Task, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase):
        self.rows, self.task, self.tokenizer = [task.with_defaults(row) for row in rows], task, tokenizer
        answers = self._answer(model, None)
        self._max_new_tokens = 2 * max(len(answer.ids) for answer in answers) + 16  # a rounded model may never stop
        self.measurements = [Measurement("float32", 4 * model.num_parameters(), _predictions(answers))]

    def add(self, outtype: str, size: int, rounded: PreTrainedModel) -> Measurement:
        self.measurements.append(Measurement(outtype, size, _predictions(self._answer(rounded, self._max_new_tokens))))
        return self.measurements[-1]

    def agreement(self, measurement: Measurement) -> float:
        """Return the share of the prompts that get float32's answer."""
        pairs = zip(measurement.predictions, self.measurements[0].predictions, strict=True)
        return sum(own == exact for own, exact in pairs) / len(self.rows)

    def table(self) -> str:
        table = [[counted(len(self.rows), "unseen row"), "MB", "answers as in float32"]]
        table += [[own.outtype, f"{own.size / 1e6:,.1f}", f"{self.agreement(own):.1%}"] for own in self.measurements]
        return format_table([row + scores for row, scores in zip(table, self._score_column(), strict=True)])

    def _score_column(self) -> list[list[str]]:
        """Return the main score's name and each measurement's value, if the rows have answers."""
        answers = list(map(reference_of, self.rows))
        if not any(answers):
            return [[] for _ in range(1 + len(self.measurements))]
        kind, inputs = kind_of(self.rows, self.task), inputs_of(self.rows)
        name = main_score(kind, list(filter(None, answers)))
        results = (score_predictions(own.predictions, answers, kind, inputs=inputs)[0] for own in self.measurements)
        return [[SCORE_NAMES[name]], *([format_estimate(own["scores"][name], "{:.1%}")] for own in results)]

    def _answer(self, model: PreTrainedModel, max_new_tokens: int | None) -> list[Answer]:
        local = LocalModel(model, self.tokenizer, self.task)
        prompts = [local.with_defaults(as_prompt(row)) for row in self.rows]
        return local.answer_all(prompts, Sampling(temperature=0, max_new_tokens=max_new_tokens), 0)


def _predictions(answers: Sequence[Answer]) -> list[str]:
    return [answer.prediction for answer in answers]


def unseen_rows(name: str, task: Task, prompts: NameOrData | None) -> list[Row]:
    """Return the rows of `prompts`, or else those that the run has held out.

    Trained rows are left out, since a model is so sure of them that rounding would look harmless.
    """
    if prompts is None:
        return rows_to_score(as_chats(load_held_out_rows(name))) if task.has_one_answer else []
    options = SuiteOptions(prompts=prompts)
    options.take_columns(task, answers="optional")
    data, stated = options.open_prompts(prompts, keep_duplicates=False), StatedTask(options)
    stated.model_tools, stated.tags = task.tools, find_tags(data, None, task)
    trained = TrainedRows.of(name)
    turns = (turn for row in read_rows(data, stated, "validation") for turn in each_turn(row))
    rows = seeded_sample((turn for turn in turns if turn not in trained), _MOST_PROMPTS)
    if not rows:
        raise SproutError(f"{name} was trained on every row of {prompts}; give --prompts that it has not seen")
    if not options.columns and not options.held_out_by:
        require_trained_layout(str(prompts), [row["prompt"][-1]["content"] for row in rows], task.columns)
    return rows
