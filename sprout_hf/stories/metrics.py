"""The scores as `evaluate.Metric` modules."""

import datasets
import evaluate

from sprout_hf.evaluation.intervals import Estimate, mean, proportion
from sprout_hf.stories.scoring import four_grams, score_story

_TEXT = datasets.Value("string")


class _StoryMetric(evaluate.Metric):
    inputs: dict[str, datasets.Value | datasets.List]

    def __init__(self, **options: object) -> None:
        super().__init__(**{"keep_in_memory": True, **options})  # so that two of them never share a cache file

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=datasets.Features(self.inputs))


class InstructionFollowing(_StoryMetric):
    """Whether stories have their requested `words` and `sentence` (empty if none), and `ended` by themselves."""

    inputs = {"predictions": _TEXT, "words": datasets.List(_TEXT), "sentence": _TEXT, "ended": datasets.Value("bool")}

    def _compute(
        self, predictions: list[str], words: list[list[str]], sentence: list[str], ended: list[bool]
    ) -> dict[str, Estimate | float | None]:
        scores = list(map(score_story, predictions, words, sentence, ended))
        return {
            "all_words": proportion(score.all_words for score in scores),
            "share_of_words": mean((score.share_of_words for score in scores), 0, 1),
            "sentence": proportion(score.sentence for score in scores),
            "ended": proportion(score.ended for score in scores),
            "reward": mean(score.reward for score in scores),
        }


class StoryQuality(_StoryMetric):
    """Signs of cheating: length, repetition, overuse of the requested `words`, and variety across the stories."""

    inputs = {"predictions": _TEXT, "words": datasets.List(_TEXT)}

    def _compute(self, predictions: list[str], words: list[list[str]]) -> dict[str, Estimate | float | None]:
        scores = list(map(score_story, predictions, words))
        grams = [gram for story in predictions for gram in set(four_grams(story))]
        return {
            "length": mean((score.length for score in scores), 0),
            "repeated_4grams": mean((score.repeated_4grams for score in scores), 0, 1),
            "overuse": mean((score.overuse for score in scores), 0),
            "variety": len(set(grams)) / len(grams) if grams else None,
        }
