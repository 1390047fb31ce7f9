"""Score a model: its answers against the reference, with 95% intervals, its losses, and metrics of `evaluate`."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from statistics import NormalDist, fmean, pstdev, stdev
from typing import TypedDict

import datasets
import evaluate
import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.recognition import AnswerKind, as_json
from sprout_hf.data.records import UnusableRecord
from sprout_hf.data.tokenization import RowTokenizer, Tokens
from sprout_hf.engine.forward import score
from sprout_hf.errors import as_sprout_error
from sprout_hf.evaluation.prompts import Prompt
from sprout_hf.loading.models import CausalLM, context_length, row_tokenizer_of
from sprout_hf.storage import Json

logger = logging.getLogger(__name__)

_RESAMPLES = 1000
_Z = NormalDist().inv_cdf(0.975)

_NO_LABEL = "(other)"
# A token is a word, or a single character of Japanese or Chinese, which are written without spaces.
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_LONGEST_WINDOW = 2048  # for the base loss, a longer context would only cost memory


class Estimate(TypedDict):
    """A score over `n` rows, with its 95% interval."""

    value: float
    low: float
    high: float
    n: int


def proportion(outcomes: Iterable[bool | None]) -> Estimate | None:
    """Return the share of true outcomes with Wilson's interval, which stays sound at 0 and 1. None is skipped."""
    known = [outcome for outcome in outcomes if outcome is not None]
    return _wilson(sum(known) / len(known), len(known)) if known else None


def _wilson(share: float, n: int) -> Estimate:
    spread = _Z**2 / n
    centre = (share + spread / 2) / (1 + spread)
    margin = _Z * math.sqrt(share * (1 - share) / n + spread / (4 * n)) / (1 + spread)
    return Estimate(
        value=share, low=min(max(0.0, centre - margin), share), high=max(min(1.0, centre + margin), share), n=n
    )


def mean(values: Iterable[float | None], low: float = -math.inf, high: float = math.inf) -> Estimate | None:
    """Return the mean with its normal interval, clipped to `low` and `high`. None is skipped."""
    known = [float(value) for value in values if value is not None]
    if not (n := len(known)):
        return None
    value = fmean(known)
    margin = _Z * stdev(known) / math.sqrt(n) if n > 1 else 0.0
    return Estimate(value=value, low=max(low, value - margin), high=min(high, value + margin), n=n)


def difference(pairs: Iterable[tuple[float | None, float | None]]) -> Estimate | None:
    """Return the mean of each pair's second minus its first. For proportions, the interval is Bonett and Price's."""
    known = [float(second) - float(first) for first, second in pairs if first is not None and second is not None]
    return _padded(known, [1, -1]) if known else None


def _padded(values: Sequence[float], padding: Sequence[float]) -> Estimate:
    """Return the mean, with an interval that also counts `padding`, so that a few equal values give a wide one."""
    value, padded = fmean(values), [*values, *padding]
    centre, margin = fmean(padded), _Z * pstdev(padded) / math.sqrt(len(padded))
    low, high = max(centre - margin, min(padded)), min(centre + margin, max(padded))
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=len(values))


def _bootstrap(statistic: Callable[[np.ndarray], float], n: int) -> Estimate:
    """Return a score from 0 to 1 with its bootstrap interval. `statistic` takes the indices of rows."""
    value, rng = statistic(np.arange(n)), np.random.default_rng(0)
    low, high = np.percentile([statistic(rng.integers(n, size=n)) for _ in range(_RESAMPLES)], [2.5, 97.5]).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n) if low < high else _wilson(value, n)


def token_f1(prediction: str, answer: str) -> float:
    predicted, expected = (Counter(_TOKEN.findall(text.casefold())) for text in (prediction, answer))
    if not predicted or not expected:
        return float(prediction == answer)
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())


def score_answer(prediction: str, answer: str, kind: AnswerKind) -> dict[str, bool | float]:
    scores = {"exact_match": prediction == answer, "token_f1": token_f1(prediction, answer)}
    if kind.name == "labels":
        scores["accuracy"] = kind.label_of(prediction) == answer
    if kind.name == "json" and (expected := as_json(answer)) is not None:
        parsed = as_json(prediction)
        scores |= {"json_parses": parsed is not None, "json_equal": _same_json(parsed, expected)}
        for key, value in expected.items() if isinstance(expected, dict) else ():
            if key in kind.keys:
                is_right = isinstance(parsed, dict) and key in parsed and _same_json(parsed[key], value)
                scores[f"key_accuracy/{key}"] = is_right
    return scores


def summarise(rows: Sequence[Json]) -> dict[str, Estimate | None]:
    """Return the mean of each score, over the rows that have it. Scores are booleans or lie between 0 and 1."""
    estimates = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        # As in Agresti and Coull's interval, two values are added at each end.
        estimates[name] = proportion(values) if isinstance(values[0], bool) else _padded(values, [0, 0, 1, 1])
    return estimates


def score_labels(predictions: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> tuple[Json, Json]:
    """Return the scores that need all rows at once (macro F1 and the majority baseline), and the confusion matrix."""
    kind, size = AnswerKind("labels", list(labels)), len(labels) + 1
    indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    true, predicted = (
        np.array([indices.get(kind.label_of(text), size - 1) for text in texts]) for texts in (answers, predictions)
    )

    def macro_f1(rows: np.ndarray) -> float:
        hits = np.bincount(true[rows], true[rows] == predicted[rows], size)[:-1]
        mentions = np.bincount(np.r_[true[rows], predicted[rows]], minlength=size)[:-1]
        return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())

    is_majority = (true == np.bincount(true).argmax()).tolist()
    scores = {"macro_f1": _bootstrap(macro_f1, len(true)), "majority_baseline": proportion(is_majority)}
    confusion = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
    by_label = zip(labels, confusion.tolist(), strict=False)
    return scores, {label: dict(zip([*labels, _NO_LABEL], counts, strict=True)) for label, counts in by_label}


def _same_json(one: object, other: object) -> bool:
    """Return whether two values are equal as JSON, where 1 equals 1.0 but neither equals true."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    def canonical(value: object) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)

    return canonical(one) == canonical(other)


class NamedMetric:
    """A metric of the `evaluate` library, by name or path. One that takes classes gets indices into `labels`."""

    def __init__(self, name: str, labels: Sequence[str]) -> None:
        self.name = Path(name).stem
        self._kind = AnswerKind("labels", list(labels))
        self._indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        with as_sprout_error(f"cannot load the metric {name}"):
            self._metric = evaluate.load(name, keep_in_memory=True)

    def __call__(self, predictions: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
        with as_sprout_error(f"the metric {self.name} cannot score these answers"):
            features = self._metric.features
            features = features[0] if isinstance(features, list) else features
            inputs = {"predictions": predictions, "references": answers}
            given = {key: [self._as_feature(features[key], text) for text in texts] for key, texts in inputs.items()}
            results = self._metric.compute(**given)
        results = results if isinstance(results, dict) else {self.name: results}
        return {f"{self.name}/{key}": float(value) for key, value in results.items() if isinstance(value, Real)}

    def _as_feature(self, feature: object, text: str) -> object:
        if not isinstance(feature, datasets.Value):
            return [text]  # the metric allows several references
        if "string" in feature.dtype:
            return text
        return self._indices.get(self._kind.label_of(text), len(self._indices)) if self._indices else float(text)


def _row_tokenizer(model: CausalLM, tokenizer: PreTrainedTokenizerBase) -> RowTokenizer:
    return row_tokenizer_of(model, tokenizer, context_length(model.config) + 1)


def _total(model: CausalLM, sequences: Sequence[Tokens], description: str) -> tuple[float, int]:
    """Return the summed loss in nats, and the number of target tokens."""
    logprobs = torch.cat(score(model, [sequence.sequence() for sequence in sequences], description)).cpu()
    return -logprobs.double().sum().item(), len(logprobs)


def base_loss(model: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> dict[str, float]:
    """Return the loss on plain text as the original Sprout measures it: joined by separators, and cut into windows."""
    row_tokenizer = _row_tokenizer(model, tokenizer)
    length = min(row_tokenizer.max_length, _LONGEST_WINDOW + 1)
    windows = list(row_tokenizer.windows(map(row_tokenizer.text, texts), length))
    nats, targets = _total(model, windows, "Base loss")
    # Separators count no bytes, and nor does the first token, which is no target.
    first = str(tokenizer.convert_ids_to_tokens(int(windows[0].ids[0])))
    byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)  # then each character is one byte
    first_bytes = len(first) if byte_level else len(tokenizer.convert_tokens_to_string([first]).encode())
    size = sum(len(text.encode()) for text in texts) - first_bytes * (row_tokenizer.bos is None)
    return {"base_loss": nats / targets, "bits_per_byte": nats / math.log(2) / max(size, 1)}


def instruction_loss(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]
) -> dict[str, float]:
    """Return the loss on the reference answers and their stop tokens, for the rows that fit the context."""
    row_tokenizer = _row_tokenizer(model, tokenizer)
    rows: list[Tokens] = []
    causes = []
    for prompt in prompts:
        try:
            rows += row_tokenizer.row(prompt.row(completion=prompt.answer)) if prompt.answer else ()
        except UnusableRecord as problem:
            causes.append(problem.cause)
    if causes:
        logger.warning("Dropped from the loss on answers: %d rows (first: %s)", len(causes), causes[0])
    if not rows:
        return {}
    nats, targets = _total(model, rows, "Instruction loss")
    return {"instruction_loss": nats / targets, "instruction_rows": len(rows)}


def chosen_wins(model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt]) -> list[Json]:
    """Return for each prompt whether its chosen answer is likelier than its rejected one, in total and per token."""
    row_tokenizer, sides = _row_tokenizer(model, tokenizer), {}
    for index, prompt in enumerate(prompts):
        if prompt.answer and prompt.rejected:
            with suppress(UnusableRecord):
                sides[index] = row_tokenizer.row(prompt.row(chosen=prompt.answer, rejected=prompt.rejected))
    if dropped := sum(bool(prompt.rejected) for prompt in prompts) - len(sides):
        logger.warning("Dropped from the pairs: %d that this model cannot take", dropped)
    scores = score(model, [side.sequence() for pair in sides.values() for side in pair], "Pairs") if sides else []
    wins = {
        index: {"chosen_wins": bool(a.sum() > b.sum()), "chosen_wins_per_token": bool(a.mean() > b.mean())}
        for index, a, b in zip(sides, scores[::2], scores[1::2], strict=True)
    }
    return [wins.get(index, {}) for index in range(len(prompts))]


def judge_loss(judge: CausalLM, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Estimate | None:
    """Return the mean over texts of the judge's loss on each, scored as a sequence of its own."""
    row_tokenizer = _row_tokenizer(judge, tokenizer)
    rows = [np.array(row_tokenizer.sequence(text))[: row_tokenizer.max_length] for text in texts if text]
    sequences = [Tokens(ids, np.ones(len(ids))).sequence() for ids in rows]
    return mean(-logprobs.mean().item() for logprobs in score(judge, sequences, "Judging"))
