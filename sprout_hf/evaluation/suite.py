"""Evaluate models side by side, on the same prompts and seeds."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

from sprout_hf.data.answers import AnswerKind, answer_of, without_thought
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.settings import READER_VERSION, DataOptions, FileOptions
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, blame
from sprout_hf.evaluation.intervals import Estimate, difference, mean, proportion
from sprout_hf.evaluation.losses import base_loss, chosen_wins, instruction_loss, judge_loss
from sprout_hf.evaluation.metrics import NamedMetric
from sprout_hf.evaluation.prompts import Answer, Prompt, as_attempt, as_prompt, fitting, read_rows, write_answers
from sprout_hf.evaluation.report import Layout
from sprout_hf.evaluation.scores import score_answer, score_labels, summarise
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import load_placed, weights_hash
from sprout_hf.loading.names import locate
from sprout_hf.options import option
from sprout_hf.rewards.options import RewardOptions, Rewards
from sprout_hf.runs.aftermath import VALIDATION_FILE, count_trained
from sprout_hf.storage import Json, public_name

logger = logging.getLogger(__name__)
Item = TypeVar("Item")

_SHORT_ANSWER, _LONG_ANSWER = 5, 100  # words
_SAMPLED_PROMPTS = 200  # of long answers, which are too slow to write for every row
_MOST_PROMPTS = 100_000  # more would hardly narrow an interval


@dataclass
class SuiteOptions(FileOptions, RewardOptions):
    prompts: str | None = option(None, "The data to evaluate on: its validation split if it has one, and else all.")
    stories: str | None = option(None, "Plain text for the base loss. For stories, by default the data's own.")
    num_prompts: int | None = option(None, "Draw this many rows. By default all, but 200 of stories and long answers.")
    half: Literal["first", "second"] | None = option(
        None, "Use the first or the second half of the data: one to choose on, and one to report on."
    )
    judge: str | None = option(None, "A model whose loss on the answers measures their fluency.")
    seed: int = option(0, "The seed of the samples, and of derived prompts.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    dataset_config: str | None = option(None, "The configuration of a dataset, or the subfolder to read.")
    dataset_test_split: str | None = option(None, "The split to evaluate on.")
    metric: list[str] | None = field(
        default=None,
        metadata={"help": "Metrics of the `evaluate` library, by name or path. Their code is run.", "action": "extend"},
    )
    reader_version: int = field(default=READER_VERSION, init=False)  # resumed `rounds` keep theirs

    def reading(self) -> DataOptions:
        return DataOptions(validation_fraction=0)

    def open_prompts(self, name: str, keep_duplicates: bool) -> Corpus:
        names = ("columns", "dataset_config", "dataset_test_split", "sheet", "encoding", "quoting")
        options = replace(self.reading(), keep_duplicates=keep_duplicates, **{own: getattr(self, own) for own in names})
        options.reader_version = self.reader_version
        return Corpus(
            [name], "prompts", options, seed=self.seed, splits=["validation"], for_reward=bool(self.named_rewards)
        )


class Suite:
    """It picks its scores from the data. A task's subclass has its own."""

    layout = Layout()

    def __init__(
        self, options: SuiteOptions, sampling: Sampling, placement: Placement | None = None, labels: Sequence[str] = ()
    ) -> None:
        """`labels` are those that the models were trained on. A few rows may show each too seldom to tell."""
        if options.num_prompts is not None and options.num_prompts < 1:
            raise SproutError("--num_prompts must be at least 1")
        self.options, self.sampling, self.placement = options, sampling, placement or Placement()
        self.source, corpus = self.open()
        self.held_out = bool(corpus.sources["validation"])
        asked = self._part(map(as_prompt, read_rows(corpus, "validation")))
        prompts = seeded_sample(asked, max(_MOST_PROMPTS, options.num_prompts or 0))
        self.kind = _kind_of([answer for answer in map(_answer, prompts) if answer], labels)
        self.answered = self.choose(prompts)
        if not self.answered:
            raise SproutError(f"{self.source} has no prompt for this evaluation")
        self.prompts = self.answered
        self.answers = [answer for answer in map(_answer, self.answered) if answer]
        self.texts: list[str] = []
        if options.stories:
            rows = read_rows(
                Corpus([options.stories], "text", options.reading().for_other_data(), splits=["validation"]),
                "validation",
            )
            self.texts = list(self._part(row["text"] for row in rows))
        if options.metric and not self.answers:
            raise SproutError(f"--metric needs answers, and {self.source} has only prompts")
        self.metrics = [NamedMetric(name, self.kind.labels) for name in options.metric or ()]
        for metric in self.metrics:
            metric(self.answers, self.answers)  # one that cannot be used should not wait for the models
        self.rewards = None
        if options.named_rewards:
            self.rewards = Rewards(options, [own.instruction for own in self.answered], self.answered[0].case)
        elif options.reward_weights:
            raise SproutError("--reward_weights needs --reward")
        self.judge = load_placed(options.judge, self.placement) if options.judge else None

    def open(self) -> tuple[str, Corpus]:
        return str(self.options.prompts), self.options.open_prompts(str(self.options.prompts), keep_duplicates=True)

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        count = self.options.num_prompts or (_SAMPLED_PROMPTS if self.has_long_answers(prompts) else len(prompts))
        if self.options.reader_version == 1 or count >= len(prompts):
            return prompts[:count]
        logger.info("Drawing %s of the rows at random.", f"{count:,}")
        return seeded_sample(prompts, count)  # not by --seed, so that other seeds sample on the same rows

    def has_long_answers(self, prompts: list[Prompt]) -> bool:
        return fmean([len((_answer(prompt) or "").split()) for prompt in prompts] or [0]) > _LONG_ANSWER

    @property
    def main_score(self) -> str:
        """The one that models are told apart by."""
        if self.rewards:
            return "reward"
        if any(prompt.rejected for prompt in self.prompts):
            return "chosen_wins_per_token"  # a sum over tokens would favour the shorter answer
        short = all(len(answer.split()) <= _SHORT_ANSWER for answer in self.answers)
        return "json_equal" if self.kind.name == "json" else "exact_match" if short or self.kind.labels else "token_f1"

    def judge_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        """`scores`, and `samples` that each have a `score`."""
        samples: list[Json] = []
        for prompt, own in zip(prompts, written, strict=True):
            prediction, answer = without_thought(own.text), _answer(prompt)
            score = (score_answer(prediction, answer, self.kind) if answer else {}) | {"ended": own.ended}
            samples.append({"answer": answer, "prediction": prediction, "score": score})
        result: Json = {"scores": summarise([sample["score"] for sample in samples]), "samples": samples}
        if self.kind.labels and (both := [(own["prediction"], own["answer"]) for own in samples if own["answer"]]):
            predictions, answers = zip(*both, strict=True)
            scores, result["confusion"] = score_labels(predictions, answers, self.kind.labels)
            result["scores"] |= scores
        return result

    def evaluate(self, name: str, label: str | None = None) -> Json:
        logger.info("Evaluating %s on %d prompts.", label or name, len(self.prompts))
        trained_on = self._count_trained(name)
        model, tokenizer = load_placed(name, self.placement)
        prompts = fitting(self.prompts, model, tokenizer)
        numbers = {id(prompt): number for number, prompt in enumerate(self.prompts)}
        rows = [numbers[id(prompt)] for prompt in prompts]  # each keeps its seed, whichever others fit this model
        written = [
            own[0] for own in write_answers(model, tokenizer, prompts, self.sampling, self.options.seed, 1, rows)
        ]
        result, wins = self.judge_answers(prompts, written), chosen_wins(model, tokenizer, prompts)
        for sample, prompt, own, won in zip(result["samples"], prompts, written, wins, strict=True):
            sample |= {"row": numbers[id(prompt)], "prompt": prompt.messages, "seed": own.seed}
            sample["score"] |= won
        scores = result["scores"] = summarise(wins) | result["scores"]
        both = [(without_thought(own.text), _answer(prompt)) for prompt, own in zip(prompts, written, strict=True)]
        if self.rewards:
            totals, each = self.rewards([as_attempt(*own, tokenizer) for own in zip(prompts, written, strict=True)])
            columns = {"reward": totals} | {f"rewards/{name}": own for name, own in each.items() if len(each) > 1}
            scores |= {name: _mean_reward(values) for name, values in columns.items()}
            for index, sample in enumerate(result["samples"]):
                sample["score"].pop("reward", None)
                sample["score"] |= {name: own[index] for name, own in columns.items() if own[index] is not None}
        for metric in self.metrics:
            scores |= metric([text for text, answer in both if answer], [answer for _, answer in both if answer])
        if self.judge:
            scores["judge_loss"] = judge_loss(*self.judge, [own.text for own in written])
        scores |= base_loss(model, tokenizer, self.texts) if self.texts else {}
        scores |= instruction_loss(model, tokenizer, self.answered)
        return {
            "name": label or (str(Path(*Path(name).parts[-2:])) if Path(name).is_absolute() else name),
            "sha256": weights_hash(model),
            "trained_on": trained_on,
            "curves": _loss_curves(Path(locate(name))),
            **result,
        }

    def report(self, results: Sequence[Json]) -> Json:
        """The results with what they were measured on, and each one against the first."""
        for result in results[1:]:
            if first := results[0]["scores"].get("bits_per_byte"):  # by bytes, so that tokenizers may differ
                result["scores"]["base_loss_change"] = result["scores"]["bits_per_byte"] / first - 1
            result["differences"] = _differences(results[0], result)
        settings = asdict(self.sampling) | asdict(self.options) | {"prompts": self.source}
        settings |= {key: public_name(settings[key]) for key in ("prompts", "stories", "judge") if settings[key]}
        settings |= {"reward": self.options.reward_settings(), "reward_funcs": None}
        settings["metric"] = [metric.name for metric in self.metrics]
        hashes = {"prompts": content_hash([own.messages for own in self.prompts]), "stories": content_hash(self.texts)}
        return {"settings": settings, "data_sha256": hashes, "main_score": self.main_score, "models": list(results)}

    def _part(self, items: Iterable[Item]) -> Iterable[Item]:
        if self.options.half is None:
            return items
        items = list(items)
        return items[: len(items) // 2] if self.options.half == "first" else items[len(items) // 2 :]

    def _count_trained(self, name: str) -> int:
        if count := count_trained(name, (own.row(completion=own.answer or []) for own in self.answered)):
            held_out = Path(name, VALIDATION_FILE)
            logger.warning(
                "Warning: %s was trained on %d of these %d rows, so its scores are too good%s.",
                *(name, count, len(self.answered)),
                f"; the rows that it held out are in {held_out}"
                if held_out.exists() and held_out.resolve() != Path(self.source).resolve()
                else "",
            )
        return count


def content_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _kind_of(answers: list[str], trained_labels: Sequence[str]) -> AnswerKind:
    known = set(trained_labels)
    if 2 * sum(answer in known for answer in answers) > len(answers):
        return AnswerKind("labels", sorted(known.union(answers)))
    return AnswerKind.of(answers)


def _mean_reward(values: Sequence[float | None]) -> Estimate | None:
    """One that is only ever 0 or 1 is a share, whose interval holds at the ends too."""
    given = [value for value in values if value is not None]
    return proportion(map(bool, given)) if set(given) <= {0, 1} else mean(given)


def _answer(prompt: Prompt) -> str | None:
    return answer_of({"completion": prompt.answer})


def _differences(first: Json, second: Json) -> Json:
    """Compare two models row by row, in each score that single rows have."""
    before = {sample["row"]: sample["score"] for sample in first["samples"] if "row" in sample}
    pairs = [(before[own["row"]], own["score"]) for own in second["samples"] if own.get("row") in before]
    found = {name: difference((a.get(name), b.get(name)) for a, b in pairs) for name in second["scores"]}
    return {name: estimate for name, estimate in found.items() if estimate}


def _loss_curves(folder: Path) -> dict[str, list[list[float]]]:
    if not (path := folder / "metrics.jsonl").is_file():
        return {}
    with blame(f"cannot read {path}"):
        lines = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        return {
            name: [[float(line["step"]), float(line[name])] for line in lines if line.get(name) is not None]
            for name in ("loss", "eval_loss")
        }
