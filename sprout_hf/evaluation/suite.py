"""Evaluate models side by side, on the same prompts and seeds, and report that as a table, JSON and HTML."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

from jinja2 import Environment, FileSystemLoader

from sprout_hf.data.columns import columns_option
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.holdout import seeded_sample
from sprout_hf.data.recognition import AnswerKind, reference_of
from sprout_hf.data.settings import READER_VERSION, DataOptions, FileOptions
from sprout_hf.data.task import Task
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.evaluation.models import AnswerOptions, LocalModel, ServedModel
from sprout_hf.evaluation.prompts import Answer, Prompt, as_attempt, as_prompt, fitting, read_rows
from sprout_hf.evaluation.scores import (
    Estimate,
    NamedMetric,
    base_loss,
    chosen_wins,
    difference,
    instruction_loss,
    judge_loss,
    mean,
    proportion,
    score_answer,
    score_labels,
    summarise,
)
from sprout_hf.loading.models import DeviceOptions, load_on_device, weights_hash
from sprout_hf.loading.names import locate
from sprout_hf.loading.tasks import RUN_FILE, load_task
from sprout_hf.options import option
from sprout_hf.rewards import RewardOptions, Rewards
from sprout_hf.runs.record import VALIDATION_FILE, count_trained
from sprout_hf.storage import Inputs, Json, public_name, read_json, require_replaceable_file, write_json, write_text

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Rows = Mapping[str, tuple[str, str]]  # a score's name -> its label and format; a name that ends in / is a prefix

_SHARE = "{:.0%}"
_ANSWERS: Rows = {
    "reward": ("reward", "{:.2f}"),
    "rewards/": ("  ", "{:.2f}"),
    "chosen_wins_per_token": ("chosen answer wins per token", _SHARE),
    "chosen_wins": ("the same, in total", _SHARE),
    "exact_match": ("exact match", _SHARE),
    "token_f1": ("token F1", _SHARE),
    "accuracy": ("accuracy", _SHARE),
    "macro_f1": ("macro F1", _SHARE),
    "majority_baseline": ("always the commonest label", _SHARE),
    "json_parses": ("JSON parses", _SHARE),
    "json_equal": ("JSON equal", _SHARE),
    "key_accuracy/": ("  key ", _SHARE),
    "ended": ("ended", _SHARE),
}
_LOSSES: Rows = {
    "judge_loss": ("judge's loss", "{:.2f}"),
    "instruction_loss": ("instruction loss", "{:.4f}"),
    "base_loss": ("base loss", "{:.4f}"),
    "bits_per_byte": ("bits per byte", "{:.4f}"),
    "base_loss_change": ("change in base loss", "{:+.1%}"),
}
_FILE_SETTINGS = ("prompts", "stories", "judge", "tools", "schema")
_CURVE_POINTS = 200
_WIDTH, _HEIGHT = 300, 130  # of a loss chart

_SHORT_ANSWER, _LONG_ANSWER = 5, 100  # words
_SAMPLED_PROMPTS = 200  # long answers are too slow to sample for every row
_MOST_PROMPTS = 100_000  # more would hardly tighten an interval


@dataclass(frozen=True)
class Layout:
    """How a report is shown. A task may add table rows, and a template that extends the default one."""

    rows: Rows = field(default_factory=dict)
    template: str = "report.html.jinja"
    helpers: Mapping[str, Callable] = field(default_factory=dict)

    def comparison(self, report: Json) -> list[list[str]]:
        """Return a row for each measured score and a column for each model, with 95% intervals in brackets."""
        table = [["", *(model["name"] for model in report["models"])]]
        for key, (label, form) in self._rows(report).items():
            cells = [_cell(model["scores"].get(key), form) for model in report["models"]]
            if set(cells) != {"-"}:
                table.append([label, *cells])
        return table

    def verdicts(self, report: Json) -> list[str]:
        """Return a sentence for each model after the first, on whether its main score differs by more than noise."""
        first, *others = report["models"]
        key, sentences = report.get("main_score", ""), []
        for model in others:
            if change := model.get("differences", {}).get(key):
                label, form = self._rows(report)[key]
                scale, digits, unit = (100, 0, " points") if "%" in form else (1, 2, "")
                size = f"{abs(change['value']) * scale:.{digits}f}{unit}"
                side = f"{size} {'above' if change['value'] > 0 else 'below'}" if change["value"] else "level with"
                interval = " to ".join(f"{change[end] * scale:+.{digits}f}" for end in ("low", "high"))
                verdict = "is more than noise" if change["low"] > 0 or change["high"] < 0 else "could be noise"
                sentences.append(f"On {label}, {model['name']} is {side} {first['name']} ({interval}): that {verdict}.")
        if counted := others and others[-1].get("differing_rows"):
            names = " and ".join(model["name"] for model in report["models"][-2:])
            sentences.append(f"{names} answer differently on {len(counted['rows'])} of {counted['of']} rows.")
        return sentences

    def write(self, report: Json, path: Path) -> Path:
        """Write the JSON to `path` and the page beside it, and return the page's path."""
        require_writable_report(path, inputs=())
        write_json(path, report)
        loader = FileSystemLoader(Path(__file__).parent)
        # Autoescaping keeps prompts and answers from being read as HTML.
        environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        content = {"table": self.comparison(report), "verdicts": self.verdicts(report), "rows": _by_row(report)}
        helpers = {"chart": _chart, "confusion_table": confusion_table, "wrong_first": _wrong_first, **self.helpers}
        page = path.with_suffix(".html")
        write_text(page, environment.get_template(self.template).render(report, **content, **helpers))
        return page

    def _rows(self, report: Json) -> Rows:
        names = dict.fromkeys(name for model in report["models"] for name in model["scores"])
        rows: dict[str, tuple[str, str]] = {}
        for key, (label, form) in _ANSWERS.items():
            family = [name for name in names if name.startswith(key)] if key.endswith("/") else [key]
            rows |= {name: (label + name.removeprefix(key), form) for name in family}
        rows = {key: row for key, row in rows.items() if key not in self.rows} | dict(self.rows)
        return rows | {name: (name, "{:.4g}") for name in names if "/" in name and name not in rows} | dict(_LOSSES)


def confusion_table(confusion: Json) -> list[list[str]]:
    """Return a row for each true label, and a column for each label that was predicted."""
    used = [name for name in next(iter(confusion.values())) if any(row[name] for row in confusion.values())]
    rows = ([label, *(str(row[name] or ".") for name in used)] for label, row in confusion.items())
    return [["true \\ predicted", *used], *rows]


def require_writable_report(path: Path, inputs: Inputs) -> None:
    """Raise unless the report and its page can be written. They may replace only those of an earlier report."""
    inputs = list(inputs)
    require_replaceable_file(path, lambda file: {"format_version", "data_sha256"} <= read_json(file).keys(), inputs)
    require_replaceable_file(
        path.with_suffix(".html"), lambda file: b"<title>Sprout evaluation</title>" in file.read_bytes()[:1000], inputs
    )


def _cell(score: Json | float | None, form: str) -> str:
    if not isinstance(score, dict):
        return "-" if score is None else form.format(score)
    low, high = (form.format(score[end]).removesuffix("%") for end in ("low", "high"))
    return f"{form.format(score['value'])} [{low}, {high}]"


def _by_row(report: Json) -> list[dict[int, Json]]:
    """Return the samples for each prompt, keyed by the column of their model."""
    rows: dict[int, dict[int, Json]] = {}
    for column, model in enumerate(report["models"]):
        for place, sample in enumerate(model["samples"]):
            rows.setdefault(sample.get("row", place), {})[column] = sample
    return [rows[number] for number in sorted(rows)]


def _wrong_first(rows: list[dict[int, Json]], main_score: str) -> list[dict[int, Json]]:
    """Sort the rows by the score of the last model, which is usually the new one, and then by the others'."""
    return sorted(rows, key=lambda row: [sample["score"].get(main_score, 1) for sample in reversed(row.values())])


def _chart(curves: dict[str, list[list[float]]]) -> Json:
    """Return the SVG points of each loss curve, and the ranges of the axes."""
    thinned = {name: _averaged(points) for name, points in curves.items() if points}
    steps, losses = zip(*(point for points in thinned.values() for point in points), strict=True)
    last, low, high = max(*steps, 1), min(losses), max(losses)
    lines = {
        name: " ".join(f"{_WIDTH * x / last:.1f},{_HEIGHT * (high - y) / (high - low or 1):.1f}" for x, y in points)
        for name, points in thinned.items()
    }
    return {"lines": lines, "last": round(last), "low": low, "high": high, "width": _WIDTH, "height": _HEIGHT}


def _averaged(points: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _CURVE_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]


@dataclass
class SuiteOptions(FileOptions, AnswerOptions, RewardOptions):
    prompts: str | None = option(None, "The data to evaluate on: its validation split if it has one, and else all.")
    stories: str | None = option(None, "Plain text for the base loss. For stories, by default the data's own.")
    num_prompts: int | None = option(None, "Draw this many rows. By default all, but 200 of stories and long answers.")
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

    def take_columns(self, task: Task) -> None:
        """Without `--columns`, read those that the task was trained on, if the prompts have them."""
        path = Path(self.prompts or "")
        is_held_out = path.name == VALIDATION_FILE and path.with_name(RUN_FILE).exists()  # it has TRL's columns
        if self.prompts and task.columns and not self.columns and not is_held_out:
            trained = replace(self, columns=columns_option(task.columns))
            with suppress(SproutError):
                trained.open_prompts(self.prompts, keep_duplicates=True)
                self.columns = trained.columns
                logger.info("Reading %s with --columns %s, as in training.", self.prompts, self.columns)

    def open_prompts(self, name: str, keep_duplicates: bool) -> Corpus:
        names = ("columns", "dataset_config", "dataset_test_split", "sheet", "encoding", "quoting")
        shared = {key: getattr(self, key) for key in (*names, "system", "tools", "schema")}
        options = replace(self.reading(), keep_duplicates=keep_duplicates, **shared)
        options.reader_version = self.reader_version
        return Corpus(
            [name], "prompts", options, seed=self.seed, splits=["validation"], for_reward=bool(self.named_rewards)
        )


class Suite:
    """The prompts and scores that models are compared on. The data decides the scores, unless a subclass does."""

    layout = Layout()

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
        self.task, self.schema = task or Task(), corpus.stated.schema
        corpus.stated.model_tools = corpus.stated.override(self.task).tools
        labels = self.task.labels if self.task.kind == "labels" else []
        self.held_out = bool(corpus.sources["validation"])
        asked = self._half(map(as_prompt, read_rows(corpus, "validation")))
        prompts = seeded_sample(asked, max(_MOST_PROMPTS, options.num_prompts or 0))
        self.kind = _kind_of([answer for answer in map(_answer, prompts) if answer], labels)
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
        self.rewards = None
        if options.named_rewards:
            self.rewards = Rewards(options, [prompt.instruction for prompt in self.answered], self.answered[0].example)
        elif options.reward_weights:
            raise SproutError("--reward_weights needs --reward")
        self.judge = load_on_device(options.judge, self.device_options) if options.judge else None

    def open(self) -> tuple[str, Corpus]:
        return str(self.options.prompts), self.options.open_prompts(str(self.options.prompts), keep_duplicates=True)

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        """Return the prompts to evaluate on."""
        count = self.options.num_prompts or (_SAMPLED_PROMPTS if self.has_long_answers(prompts) else len(prompts))
        if self.options.reader_version == 1 or count >= len(prompts):
            return prompts[:count]
        logger.info("Drawing %s of the rows at random.", f"{count:,}")
        return seeded_sample(prompts, count)  # this ignores --seed, so that every seed gets the same rows

    def has_long_answers(self, prompts: list[Prompt]) -> bool:
        return fmean([len((_answer(prompt) or "").split()) for prompt in prompts] or [0]) > _LONG_ANSWER

    @property
    def main_score(self) -> str:
        """The name of the score that models are compared by."""
        if self.rewards:
            return "reward"
        if any(prompt.rejected for prompt in self.prompts):
            return "chosen_wins_per_token"  # a sum over tokens would favour the shorter answer
        if self.kind.name == "json":
            return "json_equal"
        short = all(len(answer.split()) <= _SHORT_ANSWER for answer in self.answers)
        return "exact_match" if short or self.kind.labels else "token_f1"

    def score_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        """Return the overall `scores`, and `samples` that each have a `score`."""
        samples: list[Json] = []
        for prompt, completion in zip(prompts, written, strict=True):
            prediction, answer = completion.prediction, _answer(prompt)
            score = (score_answer(prediction, answer, self.kind) if answer else {}) | {"ended": completion.ended}
            samples.append(
                {"answer": answer, "prediction": prediction, "probability": completion.probability, "score": score}
            )
        result: Json = {"scores": summarise([sample["score"] for sample in samples]), "samples": samples}
        labelled = [(sample["prediction"], sample["answer"]) for sample in samples if sample["answer"]]
        if self.kind.labels and labelled:
            predictions, answers = zip(*labelled, strict=True)
            scores, result["confusion"] = score_labels(predictions, answers, self.kind.labels)
            result["scores"] |= scores
        return result

    def evaluate(self, name: str, label: str | None = None, constrain: bool = True) -> Json:
        """Load the model `name`, and return its entry of the report: its scores, samples and loss curves."""
        logger.info("Evaluating %s on %d prompts.", label or name, len(self.prompts))
        trained_on, task = self._count_trained(name), load_task(name)
        is_general = not (
            task.has_one_answer or task.system or task.tools
        )  # such as a chat model that a run began from
        task = self.task if task == Task() or (is_general and self.task.has_one_answer) else task
        local = LocalModel(
            name, self.device_options, task.with_schema(self.schema), constrain and self.options.constrain
        )
        model, tokenizer, complete = local.model, local.tokenizer, list(map(local.with_defaults, self.prompts))
        prompts = fitting(complete, model, tokenizer)
        numbers = {id(prompt): number for number, prompt in enumerate(complete)}
        rows = [numbers[id(prompt)] for prompt in prompts]  # each keeps its seed, whichever others fit this model
        written = local.answer(prompts, self.sampling, self.options.seed, rows)
        result, wins = self._entry(prompts, rows, written), chosen_wins(model, tokenizer, prompts)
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

    def evaluate_served(self, name: str, base_url: str) -> Json:
        """Return the entry of a served model, which has the scores that need only its answers."""
        if self.rewards or self.options.stories or any(prompt.rejected or prompt.required for prompt in self.prompts):
            raise SproutError("a served model gives no tokens, which pairs, --reward, --stories and --guide need")
        served = ServedModel(name, base_url, self.task, self.schema if self.options.constrain else None)
        logger.info("Evaluating %s at %s on %d prompts.", name, base_url, len(self.prompts))
        prompts, rows = list(map(served.with_defaults, self.prompts)), range(len(self.prompts))
        entry = self._entry(prompts, rows, served.answer(prompts, self.sampling, self.options.seed, rows))
        return {"name": f"{name} (served)", "sha256": None, "trained_on": None, "curves": {}, **entry, "served": True}

    def _entry(self, prompts: Sequence[Prompt], rows: Sequence[int], written: Sequence[Answer]) -> Json:
        result = self.score_answers(prompts, written)
        for sample, row, prompt, answer in zip(result["samples"], rows, prompts, written, strict=True):
            sample |= {"row": row, "prompt": prompt.messages, "seed": answer.seed}
        answered = [
            (answer.prediction, text) for answer, text in zip(written, map(_answer, prompts), strict=True) if text
        ]
        for metric in self.metrics:
            result["scores"] |= metric(*zip(*answered, strict=True))
        if self.judge:
            result["scores"]["judge_loss"] = judge_loss(*self.judge, [answer.text for answer in written])
        return result

    def report(self, results: Sequence[Json]) -> Json:
        """Return the results with their settings and data hashes, and compare each model with the first."""
        for result in results[1:]:
            if "bits_per_byte" in result["scores"] and (first := results[0]["scores"].get("bits_per_byte")):
                # The change is by bytes, so that tokenizers may differ.
                result["scores"]["base_loss_change"] = result["scores"]["bits_per_byte"] / first - 1
            result["differences"] = _differences(results[0], result)
            if result.get("served"):
                result["differing_rows"] = _differing_rows(results[-2], result, self.kind)
        settings = asdict(self.sampling) | asdict(self.options) | {"prompts": self.source}
        settings |= {key: public_name(settings[key]) for key in _FILE_SETTINGS if settings[key]}
        settings |= {"reward": self.options.reward_names(), "reward_funcs": None}
        settings["metric"] = [metric.name for metric in self.metrics]
        messages = [prompt.messages for prompt in self.prompts]
        hashes = {"prompts": content_hash(messages), "stories": content_hash(self.texts)}
        return {"settings": settings, "data_sha256": hashes, "main_score": self.main_score, "models": list(results)}

    def _half(self, items: Iterable[Item]) -> Iterable[Item]:
        if self.options.half is None:
            return items
        items = list(items)
        return items[: len(items) // 2] if self.options.half == "first" else items[len(items) // 2 :]

    def _count_trained(self, name: str) -> int:
        """Return how many of the rows the model was trained on, and warn if there are any."""
        if count := count_trained(name, (prompt.row(completion=prompt.answer or []) for prompt in self.answered)):
            held_out, hint = Path(name, VALIDATION_FILE), ""
            if held_out.exists() and held_out.resolve() != Path(self.source).resolve():
                hint = f"; the rows that it held out are in {held_out}"
            warning = "Warning: %s was trained on %d of these %d rows, so its scores are too good%s."
            logger.warning(warning, name, count, len(self.answered), hint)
        return count


def content_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _kind_of(answers: list[str], trained_labels: Sequence[str]) -> AnswerKind:
    """Return the kind of the answers, which is labels if most of them are among `trained_labels`."""
    known = set(trained_labels)
    if 2 * sum(answer in known for answer in answers) > len(answers):
        return AnswerKind("labels", sorted(known.union(answers)))
    return AnswerKind.of(answers)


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
    estimates = {name: difference((a.get(name), b.get(name)) for a, b in pairs) for name in second["scores"]}
    return {name: estimate for name, estimate in estimates.items() if estimate}


def _differing_rows(local: Json, served: Json, kind: AnswerKind) -> Json:
    """Return the rows on which two models answer differently. JSON is compared by value, as servers rewrite calls."""
    before = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in local["samples"]}
    after = {sample["row"]: sample.get("prediction", sample.get("story")) for sample in served["samples"]}
    scores = {row: score_answer(after[row], before[row], kind) for row in after if row in before}
    rows = [row for row, score in scores.items() if not score.get("json_equal", score["exact_match"])]
    return {"rows": rows, "of": len(scores)}


def _loss_curves(folder: Path) -> dict[str, list[list[float]]]:
    if not (path := folder / "metrics.jsonl").is_file():
        return {}
    with as_sprout_error(f"cannot read {path}"):
        lines = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        return {
            name: [[float(line["step"]), float(line[name])] for line in lines if line.get(name) is not None]
            for name in ("loss", "eval_loss")
        }
