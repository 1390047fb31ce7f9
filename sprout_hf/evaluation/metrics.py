"""Any metric of the `evaluate` library, on answers that are text."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import datasets
import evaluate

from sprout_hf.data.answers import AnswerKind
from sprout_hf.errors import blame


class NamedMetric:
    def __init__(self, name: str, labels: Sequence[str]) -> None:
        """A metric that takes classes gets each label's place in `labels`."""
        self.name = Path(name).stem
        self._kind = AnswerKind("labels", list(labels))
        self._places: dict[str | None, int] = {label: place for place, label in enumerate(labels)}
        with blame(f"cannot load the metric {name}"):
            self._metric = evaluate.load(name, keep_in_memory=True)

    def __call__(self, predictions: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
        with blame(f"the metric {self.name} cannot score these answers"):
            features = self._metric.features
            features = features[0] if isinstance(features, list) else features
            inputs = {"predictions": predictions, "references": answers}
            given = {key: [self._as(features[key], text) for text in texts] for key, texts in inputs.items()}
            results = self._metric.compute(**given)
        results = results if isinstance(results, dict) else {self.name: results}
        return {f"{self.name}/{key}": float(value) for key, value in results.items() if isinstance(value, Real)}

    def _as(self, feature: object, text: str) -> object:
        if not isinstance(feature, datasets.Value):
            return [text]  # it allows several references
        if "string" in feature.dtype:
            return text
        return self._places.get(self._kind.label_of(text), len(self._places)) if self._places else float(text)
