"""Score answers with any metric of the `evaluate` library."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import datasets
import evaluate

from sprout_hf.errors import as_sprout_error
from sprout_hf.tasks.definition.answers import AnswerKind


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
