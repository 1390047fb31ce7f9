"""Evaluate models side by side, on the same prompts and seeds, and beside baselines."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from sprout_hf.data.columns import Columns, require_trained_layout
from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.data.records import normalise_key
from sprout_hf.data.settings import READER_VERSION
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions, load_on_device, load_row_tokenizer, weights_hash
from sprout_hf.loading.names import RUN_FILE, load_record, locate
from sprout_hf.storage import Json, public_name
from sprout_hf.tasks.definition.answers import AnswerKind, reference_of
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.own_columns import own_columns
from sprout_hf.tasks.definition.reading import read_rows, read_sourced_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.words import count_words
from sprout_hf.tasks.evaluation.curves import read_curves
from sprout_hf.tasks.evaluation.differences import differences, differing_rows
from sprout_hf.tasks.evaluation.groups import group_of_each, score_groups
from sprout_hf.tasks.evaluation.losses import base_loss, chosen_wins, instruction_loss, judge_loss
from sprout_hf.tasks.evaluation.marks import marked
from sprout_hf.tasks.evaluation.metrics import NamedMetric
from sprout_hf.tasks.evaluation.next_step import next_step
from sprout_hf.tasks.evaluation.options import SuiteOptions
from sprout_hf.tasks.evaluation.ranking import differing_settings, ranking, run_settings
from sprout_hf.tasks.evaluation.report import ReportLayout
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt, warn_of_refusals_and_cuts
from sprout_hf.tasks.inference.served import ServedModel
from sprout_hf.tasks.runs.trained_rows import VALIDATION_FILE, TrainedRows, load_training_sample
from sprout_hf.tasks.scoring.answers import SCORE_NAMES, is_right, kind_of, main_score, score_predictions, summarise
from sprout_hf.tasks.scoring.attempts import as_attempt
from sprout_hf.tasks.scoring.baselines import FITTED_ROWS, score_baselines
from sprout_hf.tasks.scoring.edits import inputs_of
from sprout_hf.tasks.scoring.intervals import Estimate, mean, proportion
from sprout_hf.tasks.scoring.near_copies import count_near_copies
from sprout_hf.tokenization.rows import Row, each_turn
from sprout_hf.trainers.rewards import Rewards
from sprout_hf.utils.sampling import seeded_sample

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_FILE_SETTINGS = ("prompts", "stories", "judge", "tools", "schema", "baseline_data")
_LONG_ANSWER = 100  # words
_SAMPLED_PROMPTS = 200  # long answers are too slow to sample for every row
_MOST_PROMPTS = 100_000  # more would hardly tighten an interval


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
        self.options = options
        self.sampling = sampling
        self.device_options = device_options or DeviceOptions()
        self.task = task or Task()

        self.source, data = self.open()
        if not options.named_rewards and not options.columns:
            _refuse_predictions_as_answers(data)
        stated = StatedTask(options)
        stated.model_tools = stated.override(self.task).tools
        self.tags = stated.tags = [] if options.named_rewards else find_tags(data, options.tags, self.task)
        self.schema = stated.schema
        self.held_out = bool(data.sources.validation)
        prompts = self._read_prompts(data, stated)
        self.kind = self._kind_of(prompts)
        self.answered = self.choose(prompts)  # as the data has them, with their reference answers
        if not self.answered:
            raise SproutError(f"{self.source} has no prompt for this evaluation")
        self.prompts = self.answered  # as the models get them, which a subclass may change
        self.answers = [answer for answer in map(_answer, self.answered) if answer]

        if options.by:  # a wrong name is refused before any model is loaded
            group_of_each(self.answered, options.by, self.source)

        self._names: dict[str, str] = {}  # the folder or Hub id of each local model, by its name in the report
        self.texts = self._read_texts()
        self.metrics = self._load_metrics()
        self.training = self._read_baseline_rows()
        self.rewards = self._load_rewards()
        if self.training and not (self.answers and self.main_score in SCORE_NAMES):
            raise SproutError("--baseline_data is for reference answers, and not for stories, pairs or --reward")
        self.judge = load_on_device(options.judge, self.device_options) if options.judge else None

    def _read_prompts(self, data: OpenData, stated: StatedTask) -> list[Prompt]:
        options = self.options
        data.account.notes.used_elsewhere.add(f"column {normalise_key(options.by)!r}")
        every_prompt = (
            replace(as_prompt(turn), own_columns=own_columns(record, data.columns.mapping))
            for _, record, row in self._half(read_sourced_rows(data, stated, "validation", options.seed))
            for turn in ([row] if options.named_rewards else each_turn(row))
        )
        prompts = seeded_sample(every_prompt, max(_MOST_PROMPTS, options.num_prompts or 0))
        if not options.columns and not options.held_out_by:
            require_trained_layout(self.source, [prompt.instruction for prompt in prompts], self.task.columns)
        return prompts

    def _kind_of(self, prompts: Sequence[Prompt]) -> AnswerKind:
        task = replace(self.task, tags=self.tags).with_schema(self.schema)
        return kind_of([prompt.row_with_answer for prompt in prompts], task)

    def _read_texts(self) -> list[str]:
        """Return the plain texts of the base loss."""
        options = self.options
        if not options.stories:
            return []
        reading = options.reading().for_other_data()
        data = open_data([options.stories], "text", reading, splits=["validation"])
        return list(self._half(row["text"] for row in read_rows(data, StatedTask(reading), "validation")))

    def _load_metrics(self) -> list[NamedMetric]:
        if self.options.metric and not self.answers:
            raise SproutError(f"--metric needs answers, and {self.source} has only prompts")
        metrics = [NamedMetric(name, self.kind.labels) for name in self.options.metric or ()]
        for metric in metrics:
            metric(self.answers, self.answers)  # fail before any model is loaded if the metric cannot be used
        return metrics

    def _read_baseline_rows(self) -> list[Row]:
        """Return the rows that the user has given to fit a baseline to."""
        if not self.options.baseline_data:
            return []
        training = self.options.open_prompts(self.options.baseline_data, keep_duplicates=True, split="train")
        return seeded_sample(read_rows(training, StatedTask(self.options), "train", self.options.seed), FITTED_ROWS)

    def _load_rewards(self) -> Rewards | None:
        options = self.options
        if options.named_rewards:
            return Rewards(options, [prompt.instruction for prompt in self.answered], self.answered[0].example)
        if options.reward_weights:
            raise SproutError("--reward_weights needs --reward")
        return None

    def open(self) -> tuple[str, OpenData]:
        return str(self.options.prompts), self.options.open_prompts(self.options.prompts or "", keep_duplicates=True)

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        """Return the prompts to evaluate on."""
        count = self.options.num_prompts or (_SAMPLED_PROMPTS if self.has_long_answers(prompts) else len(prompts))
        if count >= len(prompts):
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
        self.prompts = list(compress(self.prompts, unseen))
        self.answered = list(compress(self.answered, unseen))
        self.answers = [answer for answer in map(_answer, self.answered) if answer]
        self.kind = self._kind_of(self.answered)

    def score_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        """Return the overall `scores`, and `samples` that each have a `score`."""
        # As in `predict`, a server's answer that does not fit the schema is no answer.
        predictions = [output.prediction if output.is_valid else "" for output in written]
        probabilities = [0.0 if output.refusal else output.probability for output in written]
        answers = [_answer(prompt) for prompt in prompts]
        inputs = inputs_of([prompt.row() for prompt in prompts])
        result, scores = score_predictions(predictions, answers, self.kind, probabilities, inputs)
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
        for sample, score in zip(result["samples"], scores, strict=True):
            if score:
                sample["is_right"] = is_right(score, self.kind)
                if not sample["is_right"] and sample["prediction"]:
                    sample["marked"] = marked(sample["prediction"], sample["answer"], self.kind)
        return result

    def evaluate(self, name: str, label: str | None = None, constrain: bool = True) -> Json:
        """Load the model `name`, and return its entry of the report: its scores, samples and loss curves."""
        logger.info("Evaluating %s on %d prompts of %s.", label or name, len(self.prompts), self.source)
        trained_on = self._count_trained(name)
        task = self._task_of(name)
        if not self.options.baseline_data:
            self.training = load_training_sample(name) or self.training
        local = LocalModel.load(name, self.device_options, task, constrain and self.options.constrain)
        model, tokenizer = local.model, local.tokenizer
        prompts = [local.with_defaults(prompt) for prompt in self.prompts]
        written = local.answer_all(prompts, self.sampling, self.options.seed)
        result = self._entry(prompts, written)
        wins = chosen_wins(model, tokenizer, list(map(local.shortened, prompts)))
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
        if self.texts:
            scores |= base_loss(model, tokenizer, self.texts)
        scores |= instruction_loss(
            model, tokenizer, [local.shortened(local.with_defaults(own)) for own in self.answered]
        )
        label = label or (str(Path(*Path(name).parts[-2:])) if Path(name).is_absolute() else name)
        self._names[label] = name
        return {
            "name": label,
            "sha256": weights_hash(model),
            "trained_on": trained_on,
            "curves": read_curves(Path(locate(name))),
            **result,
        }

    def _task_of(self, name: str) -> Task:
        """Return the model's own task, or the suite's if its own says nothing about the answers."""
        task = load_task(name)
        writes_free_text = task.kind == "text" and not task.system and not task.tools
        if task == Task() or (writes_free_text and self.task.kind != "text"):
            task = self.task
        return replace(task, max_prompt_tokens=self.options.max_prompt_tokens or task.max_prompt_tokens).with_schema(
            self.schema
        )

    def evaluate_served(self, name: str, base_url: str, reasoning_effort: str | None, local: str | None) -> Json:
        """Return the entry of a served model, which has the scores that need only its answers.

        Its prompts are shortened as those of the `local` model are, since a server does not share its tokenizer.
        """
        if self.rewards or self.options.stories or any(prompt.rejected or prompt.guidance for prompt in self.prompts):
            raise SproutError("a served model gives no tokens, which pairs, --reward, --stories and --guide need")
        constrain = self.schema is not None and self.options.constrain
        task = replace(self.task, max_prompt_tokens=None if local else self.options.max_prompt_tokens)
        served = ServedModel(name, base_url, task.with_schema(self.schema), constrain, reasoning_effort)
        logger.info("Evaluating %s at %s on %d prompts.", name, served.host, len(self.prompts))
        prompts = [served.with_defaults(prompt) for prompt in self.prompts]
        if local and self._task_of(local).max_prompt_tokens:
            task, row_tokenizer = self._task_of(local), load_row_tokenizer(local)
            prompts = [prompt.shortened(task, row_tokenizer) for prompt in prompts]
        written = served.answer(prompts, self.sampling, self.options.seed, range(len(prompts)))
        entry = self._entry(prompts, written)
        return {"name": f"{name} (served)", "sha256": None, "trained_on": None, "curves": {}, **entry, "served": True}

    def _entry(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        warn_of_refusals_and_cuts(written)
        result = self.score_answers(prompts, written)
        for row, (sample, prompt, answer) in enumerate(zip(result["samples"], prompts, written, strict=True)):
            sample |= {"row": row, "prompt": prompt.messages, "seed": answer.seed}
            if answer.refusal:
                sample["refusal"] = answer.refusal
            if answer.input_cut:
                sample["input_cut"] = True
            if prompt.own_columns:
                sample["own_columns"] = prompt.own_columns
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
        first = results[0]["scores"].get("bits_per_byte")
        for result in results[1:]:
            if first and "bits_per_byte" in result["scores"]:
                # The change is by bytes, so that tokenizers may differ.
                result["scores"]["base_loss_change"] = result["scores"]["bits_per_byte"] / first - 1
            result["differences"] = differences(results[0], result)
            if result.get("served"):
                result["differing_rows"] = differing_rows(results[-2], result)
        settings = asdict(self.sampling) | asdict(self.options)
        settings |= {"prompts": self.source, "reader_version": READER_VERSION}
        settings |= {key: public_name(str(settings[key])) for key in _FILE_SETTINGS if settings[key]}
        settings |= {"reward": self.options.reward_names(), "reward_funcs": None}
        settings["metric"] = [metric.name for metric in self.metrics]
        self._add_settings_and_groups(results)
        best, *others = order = ranking(results, self.main_score)
        baselines = self._baselines(results[best])
        rows = [prompt.row_with_answer for prompt in self.prompts]
        record = load_record(self.options.held_out_by, RUN_FILE) if self.options.held_out_by else {}
        report = {
            "settings": settings,
            "data_sha256": self.data_hashes(),
            "main_score": self.main_score,
            "models": list(results),
            "best_model": best,
            "ranking": order,
            "lead_over_second": differences(results[others[0]], results[best]).get(self.main_score) if others else None,
            "baselines": baselines,
            "near_copies": count_near_copies(rows, self.training) if baselines else 0,
            "model_labelled": (record.get("results") or {}).get("held_out", {}).get("model_labelled", False),
        }
        model = self._names.get(results[best]["name"], "")
        # Commands are to be typed where this one was, and the report names no folder above that.
        model, source = (os.path.relpath(own) if Path(own).exists() else own for own in (model or "-", self.source))
        return report | {"next_step": next_step(report, model, source, self.kind, self.training)}

    def _add_settings_and_groups(self, results: Sequence[Json]) -> None:
        runs = [run_settings(self._names[own["name"]]) if own["name"] in self._names else {} for own in results]
        for result, settings in zip(results, differing_settings(runs), strict=True):
            result["differing_settings"] = settings
            if self.options.by:
                groups = group_of_each(self.answered, self.options.by, self.source)
                result["groups"] = score_groups(result["samples"], groups)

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


def _refuse_predictions_as_answers(data: OpenData) -> None:
    """Refuse the unreviewed output of `sprout predict`, on which a model would be scored against itself."""
    is_predicted = Columns(None, "supervised").is_predicted
    for name, reading in data.readings.items():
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
