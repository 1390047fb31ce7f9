"""Evaluate models side by side, on the same prompts and seeds, and beside baselines."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

from sprout_hf.data.answers import AnswerKind, each_turn, reference_of
from sprout_hf.data.columns import Columns, columns_hint, columns_option, require_trained_layout, spelt_as_trained
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.holdout import seeded_sample
from sprout_hf.data.records import Row
from sprout_hf.data.settings import READER_VERSION, DataOptions, FileOptions
from sprout_hf.data.task import Task
from sprout_hf.data.words import count_words
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.losses import base_loss, chosen_wins, instruction_loss, judge_loss
from sprout_hf.evaluation.metrics import NamedMetric
from sprout_hf.evaluation.report import ReportLayout
from sprout_hf.inference.models import AnswerOptions, LocalModel
from sprout_hf.inference.prompts import Answer, Prompt, as_attempt, as_prompt, read_rows, warn_of_refusals
from sprout_hf.inference.served import ServedModel
from sprout_hf.loading.models import DeviceOptions, load_on_device, weights_hash
from sprout_hf.loading.names import locate
from sprout_hf.loading.tasks import RUN_FILE, load_record, load_task
from sprout_hf.options import option
from sprout_hf.rewards import RewardOptions, Rewards
from sprout_hf.runs.held_out import VALIDATION_FILE
from sprout_hf.runs.trained_rows import TrainedRows, load_training_sample
from sprout_hf.scoring.answers import (
    SCORE_NAMES,
    is_right,
    kind_of,
    main_score,
    paired_difference,
    score_answer,
    score_predictions,
    summarise,
)
from sprout_hf.scoring.baselines import FITTED_ROWS, score_baselines
from sprout_hf.scoring.edits import inputs_of
from sprout_hf.scoring.intervals import Estimate, mean, proportion
from sprout_hf.scoring.near_copies import count_near_copies
from sprout_hf.storage import Json, public_name

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_FILE_SETTINGS = ("prompts", "stories", "judge", "tools", "schema", "baseline_data")
_LONG_ANSWER = 100  # words
_SAMPLED_PROMPTS = 200  # long answers are too slow to sample for every row
_MOST_PROMPTS = 100_000  # more would hardly tighten an interval


@dataclass
class SuiteOptions(FileOptions, AnswerOptions, RewardOptions):
    prompts: str | None = option(
        None, "The data: its validation split if it has one, and else all. By default a run's held-out rows."
    )
    stories: str | None = option(None, "Plain text for the base loss. For stories, by default the data's own.")
    num_prompts: int | None = option(None, "Draw this many rows. By default all, but 200 of stories and long answers.")
    baseline_data: str | None = option(None, "Training rows to fit a baseline to. By default the last run's own.")
    skip_trained: bool = option(False, "Leave out the rows that any of the models was trained on.")
    half: Literal["first", "second"] | None = option(
        None, "Use the first or the second half of the data: one to choose on, and one to report on."
    )
    judge: str | None = option(None, "A model whose loss on the answers measures their fluency.")
    seed: int = option(0, "The seed of the samples, and of derived prompts.")
    columns: str | None = option(None, "Which columns to read, as in prompt=A,completion=B. By default as in training.")
    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    dataset_test_split: str | None = option(None, "The split to evaluate on.")
    metric: list[str] | None = field(
        default=None,
        metadata={"help": "Metrics of the `evaluate` library, by name or path. Their code is run.", "action": "extend"},
    )
    reader_version: int = field(default=READER_VERSION, init=False)  # resumed rounds keep the recorded version

    def reading(self) -> DataOptions:
        return DataOptions(validation_fraction=0)

    @property
    def held_out_by(self) -> Path | None:
        """The folder of the run whose held-out rows are the prompts, if they are."""
        path = Path(self.prompts or "")
        return path.parent if path.name == VALIDATION_FILE and path.with_name(RUN_FILE).exists() else None

    def take_columns(self, task: Task) -> None:
        """Without `--columns`, read those that the task was trained on, if the prompts have them."""
        self.columns = spelt_as_trained(self.columns, task.columns)
        if self.prompts and task.columns and not self.columns and not self.held_out_by:  # those have TRL's columns
            trained = replace(self, columns=columns_option(task.columns))
            with suppress(SproutError):
                trained.open_prompts(self.prompts, keep_duplicates=True)
                self.columns = trained.columns
                logger.info("Reading %s with --columns %s, as in training.", self.prompts, columns_hint(task.columns))

    def open_prompts(self, name: str, keep_duplicates: bool, split: str = "validation") -> Corpus:
        names = ("columns", "dataset_config", "dataset_test_split", "sheet", "encoding", "quoting")
        shared = {key: getattr(self, key) for key in (*names, "system", "tools", "schema")}
        options = replace(self.reading(), keep_duplicates=keep_duplicates, **shared)
        options.reader_version = self.reader_version
        for_reward = bool(self.named_rewards)
        for_scoring = split == "validation" and not for_reward
        return Corpus([name], "prompts", options, None, self.seed, [split], for_reward, for_scoring)


class Suite:
    """The prompts and scores that models are compared on. The data decides the scores, unless a subclass does."""

    layout = ReportLayout()

    def __init__(
        self,
        options: SuiteOptions,
        sampling: Sampling,
        device_options: DeviceOptions | None = None,
        task: Task | None = None,
    ) -> None:
        """Read the data. A model that has no task of its own, such as the base of a run, is given `task`."""
        if options.num_prompts is not None and options.num_prompts < 1:
            raise SproutError("--num_prompts must be at least 1")
        self.options, self.sampling, self.device_options = options, sampling, device_options or DeviceOptions()
        self.source, corpus = self.open()
        if not options.named_rewards and not options.columns:
            _refuse_predictions_as_answers(corpus)
        self.task, self.schema = task or Task(), corpus.stated.schema
        corpus.stated.model_tools = corpus.stated.override(self.task).tools
        self.held_out = bool(corpus.sources["validation"])
        rows = self._half(read_rows(corpus, "validation"))
        if not options.named_rewards:
            rows = (turn for row in rows for turn in each_turn(row))
        prompts = seeded_sample(map(as_prompt, rows), max(_MOST_PROMPTS, options.num_prompts or 0))
        if not options.columns and not options.held_out_by:
            require_trained_layout(self.source, [prompt.instruction for prompt in prompts], self.task.columns)
        self.kind = kind_of([prompt.row_with_answer for prompt in prompts], self.task.with_schema(self.schema))
        self.answered = self.choose(prompts)
        if not self.answered:
            raise SproutError(f"{self.source} has no prompt for this evaluation")
        self.prompts = self.answered
        self.answers = [answer for answer in map(_answer, self.answered) if answer]
        self.texts: list[str] = []
        if options.stories:
            stories = Corpus([options.stories], "text", options.reading().for_other_data(), splits=["validation"])
            self.texts = list(self._half(row["text"] for row in read_rows(stories, "validation")))
        if options.metric and not self.answers:
            raise SproutError(f"--metric needs answers, and {self.source} has only prompts")
        self.metrics = [NamedMetric(name, self.kind.labels) for name in options.metric or ()]
        for metric in self.metrics:
            metric(self.answers, self.answers)  # fail before any model is loaded if the metric cannot be used
        self.training: list[Row] = []  # that a baseline is fitted to
        if options.baseline_data:
            training = options.open_prompts(options.baseline_data, keep_duplicates=True, split="train")
            self.training = seeded_sample(read_rows(training, "train"), FITTED_ROWS)
        self.rewards = None
        if options.named_rewards:
            self.rewards = Rewards(options, [prompt.instruction for prompt in self.answered], self.answered[0].example)
        elif options.reward_weights:
            raise SproutError("--reward_weights needs --reward")
        if self.training and not (self.answers and self.main_score in SCORE_NAMES):
            raise SproutError("--baseline_data is for reference answers, and not for stories, pairs or --reward")
        self.judge = load_on_device(options.judge, self.device_options) if options.judge else None

    def open(self) -> tuple[str, Corpus]:
        return str(self.options.prompts), self.options.open_prompts(self.options.prompts or "", keep_duplicates=True)

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        """Return the prompts to evaluate on."""
        count = self.options.num_prompts or (_SAMPLED_PROMPTS if self.has_long_answers(prompts) else len(prompts))
        if self.options.reader_version == 1 or count >= len(prompts):
            return prompts[:count]
        logger.info("Drawing %s of the rows at random.", f"{count:,}")
        return seeded_sample(prompts, count)  # this ignores --seed, so that every seed gets the same rows

    def has_long_answers(self, prompts: list[Prompt]) -> bool:
        return fmean([count_words(_answer(prompt) or "") for prompt in prompts] or [0]) > _LONG_ANSWER

    @property
    def main_score(self) -> str:
        """The name of the score that models are compared by."""
        if self.rewards:
            return "reward"
        if any(prompt.rejected for prompt in self.prompts):
            return "chosen_wins_per_token"  # a sum over tokens would favour the shorter answer
        return main_score(self.kind, self.answers)

    def leave_out_trained(self, models: Sequence[str]) -> None:
        rows = [prompt.row_with_answer for prompt in self.answered]
        by_model = {model: TrainedRows.of(model) for model in models}
        for model, trained in by_model.items():
            if not trained.is_complete:
                raise SproutError(
                    f"--skip_trained cannot tell which rows {model} was trained on, since it has no full record of "
                    "them; evaluate the run that it came from, or leave out --skip_trained"
                )
        unseen = [not any(row in trained for trained in by_model.values()) for row in rows]
        if not any(unseen):
            raise SproutError(
                f"the models were trained on every row of {self.source}; "
                "give other --prompts, or leave out --skip_trained"
            )
        logger.info("Leaving out %d rows that were trained on.", unseen.count(False))
        self.prompts, self.answered = list(compress(self.prompts, unseen)), list(compress(self.answered, unseen))
        self.answers = [answer for answer in map(_answer, self.answered) if answer]
        self.kind = kind_of(list(compress(rows, unseen)), self.task.with_schema(self.schema))

    def score_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        """Return the overall `scores`, and `samples` that each have a `score`."""
        # As in `predict`, a server's answer that does not fit the schema is no answer.
        predictions = [output.prediction if output.is_valid else "" for output in written]
        probabilities = [0.0 if output.refusal else output.probability for output in written]
        answers, inputs = list(map(_answer, prompts)), inputs_of([prompt.row() for prompt in prompts])
        result, scores = score_predictions(predictions, answers, self.kind, probabilities, inputs)
        result["wholly_right"] = sum(is_right(score, self.kind) for score in scores if score)
        result["scores"]["ended"] = proportion(output.ended for output in written)
        result["samples"] = [
            {
                "answer": answer,
                "prediction": output.prediction,
                "probability": output.probability,
                "score": score | {"ended": output.ended},
            }
            for answer, output, score in zip(answers, written, scores, strict=True)
        ]
        return result

    def evaluate(self, name: str, label: str | None = None, constrain: bool = True) -> Json:
        """Load the model `name`, and return its entry of the report: its scores, samples and loss curves."""
        logger.info("Evaluating %s on %d prompts of %s.", label or name, len(self.prompts), self.source)
        trained_on, task = self._count_trained(name), load_task(name)
        if not self.options.baseline_data:
            self.training = load_training_sample(name) or self.training
        writes_free_text = task.kind == "text" and not task.system and not task.tools
        task = self.task if task == Task() or (writes_free_text and self.task.kind != "text") else task
        constrain &= self.options.constrain
        local = LocalModel.load(name, self.device_options, task.with_schema(self.schema), constrain)
        model, tokenizer, prompts = local.model, local.tokenizer, list(map(local.with_defaults, self.prompts))
        written = local.answer_all(prompts, self.sampling, self.options.seed)
        result, wins = self._entry(prompts, written), chosen_wins(model, tokenizer, prompts)
        for sample, won in zip(result["samples"], wins, strict=True):
            sample["score"] |= won
        scores = result["scores"] = summarise(wins) | result["scores"]
        if self.rewards:
            pairs = zip(prompts, written, strict=True)
            totals, each = self.rewards([as_attempt(prompt, answer, tokenizer) for prompt, answer in pairs])
            columns = {"reward": totals} | {f"rewards/{key}": values for key, values in each.items() if len(each) > 1}
            scores |= {key: _mean_reward(values) for key, values in columns.items()}
            for index, sample in enumerate(result["samples"]):
                sample["score"].pop("reward", None)
                sample["score"] |= {key: values[index] for key, values in columns.items() if values[index] is not None}
        scores |= base_loss(model, tokenizer, self.texts) if self.texts else {}
        scores |= instruction_loss(model, tokenizer, list(map(local.with_defaults, self.answered)))
        return {
            "name": label or (str(Path(*Path(name).parts[-2:])) if Path(name).is_absolute() else name),
            "sha256": weights_hash(model),
            "trained_on": trained_on,
            "curves": _loss_curves(Path(locate(name))),
            **result,
        }

    def evaluate_served(self, name: str, base_url: str, reasoning_effort: str | None) -> Json:
        """Return the entry of a served model, which has the scores that need only its answers."""
        if self.rewards or self.options.stories or any(prompt.rejected or prompt.required for prompt in self.prompts):
            raise SproutError("a served model gives no tokens, which pairs, --reward, --stories and --guide need")
        constrain = self.schema is not None and self.options.constrain
        served = ServedModel(name, base_url, self.task.with_schema(self.schema), constrain, reasoning_effort)
        logger.info("Evaluating %s at %s on %d prompts.", name, served.host, len(self.prompts))
        prompts, rows = list(map(served.with_defaults, self.prompts)), range(len(self.prompts))
        written = served.answer(prompts, self.sampling, self.options.seed, rows)
        entry = self._entry(prompts, written)
        return {"name": f"{name} (served)", "sha256": None, "trained_on": None, "curves": {}, **entry, "served": True}

    def _entry(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        warn_of_refusals(written)
        result = self.score_answers(prompts, written)
        for row, (sample, prompt, answer) in enumerate(zip(result["samples"], prompts, written, strict=True)):
            sample |= {"row": row, "prompt": prompt.messages, "seed": answer.seed}
            if answer.refusal:
                sample["refusal"] = answer.refusal
        answered = [
            (answer.prediction, text) for answer, text in zip(written, map(_answer, prompts), strict=True) if text
        ]
        for metric in self.metrics:
            result["scores"] |= metric(*zip(*answered, strict=True))
        if self.judge:
            result["scores"]["judge_loss"] = judge_loss(*self.judge, [answer.text for answer in written])
        return result

    def report(self, results: Sequence[Json]) -> Json:
        """Return the results with their settings and data hashes, and compare the models and the baselines."""
        for result in results[1:]:
            if "bits_per_byte" in result["scores"] and (first := results[0]["scores"].get("bits_per_byte")):
                # The change is by bytes, so that tokenizers may differ.
                result["scores"]["base_loss_change"] = result["scores"]["bits_per_byte"] / first - 1
            result["differences"] = _differences(results[0], result)
            if result.get("served"):
                result["differing_rows"] = _differing_rows(results[-2], result)
        settings = asdict(self.sampling) | asdict(self.options) | {"prompts": self.source}
        settings |= {key: public_name(settings[key]) for key in _FILE_SETTINGS if settings[key]}
        settings |= {"reward": self.options.reward_names(), "reward_funcs": None}
        settings["metric"] = [metric.name for metric in self.metrics]
        values = [(result["scores"].get(self.main_score) or {}).get("value", -math.inf) for result in results]
        best = max(reversed(range(len(results))), key=values.__getitem__)
        baselines, rows = self._baselines(results[best]), [prompt.row_with_answer for prompt in self.prompts]
        record = load_record(self.options.held_out_by, RUN_FILE) if self.options.held_out_by else {}
        return {
            "settings": settings,
            "data_sha256": self.data_hashes(),
            "main_score": self.main_score,
            "models": list(results),
            "best_model": best,
            "baselines": baselines,
            "near_copies": count_near_copies(rows, self.training) if baselines else 0,
            "model_labelled": (record.get("results") or {}).get("held_out", {}).get("model_labelled", False),
        }

    def data_hashes(self) -> dict[str, str]:
        messages = [prompt.messages for prompt in self.prompts]
        return {"prompts": content_hash(messages), "stories": content_hash(self.texts)}

    def _baselines(self, result: Json) -> list[Json]:
        """Score the baselines, and compare the model of `result` with each."""
        if self.main_score not in result["scores"].keys() & SCORE_NAMES.keys():
            return []
        rows = [prompt.row_with_answer for prompt in self.prompts]
        scores = [sample["score"] for sample in result["samples"]]
        return score_baselines(rows, self.training, self.kind, scores, self.main_score)

    def _half(self, items: Iterable[Item]) -> Iterable[Item]:
        if self.options.half is None:
            return items
        items = list(items)
        return items[: len(items) // 2] if self.options.half == "first" else items[len(items) // 2 :]

    def _count_trained(self, name: str) -> int | None:
        """Return how many of the rows the model was trained on, or None if that is unknown, and warn if any may be."""
        trained = TrainedRows.of(name)
        count = sum(prompt.row_with_answer in trained for prompt in self.answered)
        if not count and not trained.is_complete:
            logger.warning("Note: cannot tell whether %s was trained on these rows, since it has no full record.", name)
            return None
        if count:
            held_out, hint = Path(name, VALIDATION_FILE), ""
            if held_out.exists() and held_out.resolve() != Path(self.source).resolve():
                hint = f"; the rows that it held out are in {held_out}"
            warning = "Warning: %s was trained on %d of these %d rows, so its scores are too good%s."
            logger.warning(warning, name, count, len(self.answered), hint)
        return count


def content_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _refuse_predictions_as_answers(corpus: Corpus) -> None:
    """Refuse the unreviewed output of `sprout predict`, on which a model would be scored against itself."""
    is_predicted = Columns(None, reads_predictions=True).is_predicted
    for name, reading in corpus.readings.items():
        if all(is_predicted(record) and "correction" not in record for record in reading.sample):
            raise SproutError(
                f"the only answers in {name} are a model's predictions; "
                "to measure agreement with them, pass --columns prompt=A,completion=prediction"
            )


def _mean_reward(values: Sequence[float | None]) -> Estimate | None:
    """Return the mean reward. One that is only ever 0 or 1 is a proportion, whose interval also holds at 0 and 1."""
    given = [value for value in values if value is not None]
    return proportion(map(bool, given)) if set(given) <= {0, 1} else mean(given)


def _answer(prompt: Prompt) -> str | None:
    return reference_of({"completion": prompt.answer})


def _differences(first: Json, second: Json) -> Json:
    """Compare two models row by row, in each score that single rows have."""
    before = {sample["row"]: sample["score"] for sample in first["samples"] if "row" in sample}
    pairs = [(before[sample["row"]], sample["score"]) for sample in second["samples"] if sample.get("row") in before]
    estimates = {name: paired_difference(pairs, name) for name in second["scores"]}
    return {name: estimate for name, estimate in estimates.items() if estimate}


def _differing_rows(local: Json, served: Json) -> Json:
    """Return the rows on which two models answer differently. JSON is compared by value, as servers rewrite calls."""
    before = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in local["samples"]}
    after = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in served["samples"]}
    scores = {row: score_answer(after[row], before[row], AnswerKind("json")) for row in after if row in before}
    return {"rows": [row for row, score in scores.items() if not score["json_equal"]], "of": len(scores)}


def _loss_curves(folder: Path) -> dict[str, list[list[float]]]:
    if not (path := folder / "metrics.jsonl").is_file():
        return {}
    with as_sprout_error(f"cannot read {path}"):
        lines = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        return {
            name: [[float(line["step"]), float(line[name])] for line in lines if line.get(name) is not None]
            for name in ("loss", "eval_loss")
        }
