"""Evaluate models on prompts for stories: whether they follow the instruction, and whether they cheat."""

import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import datasets
import evaluate

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.data.opening import OpenData
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.storage import Json
from sprout_hf.stories.guided import GUIDE_HELP, required_by
from sprout_hf.stories.instructions import mostly_ask_for_stories, words_and_sentence
from sprout_hf.stories.options import DataOptions
from sprout_hf.stories.rewards import StoryRewardOptions
from sprout_hf.stories.scores import four_grams, highlight, score_story
from sprout_hf.tasks.definition.reading import stated_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.evaluation.options import SuiteOptions
from sprout_hf.tasks.evaluation.report import ReportLayout
from sprout_hf.tasks.evaluation.suite import Suite
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt
from sprout_hf.tasks.scoring.intervals import Estimate, mean, proportion
from sprout_hf.tokenization.rows import message
from sprout_hf.utils.in_memory import NameOrData
from sprout_hf.utils.options import option

DERIVE_HELP = "Take plain texts for stories, and make prompts from them. By default only if they look like stories."

STORY_FLAGS = ("protocol", "mix_words", "sentence_rate", "extra_fields_rate", "guide")

_ORIGINAL_PROMPTS = 20
_SAMPLED_RECORDS = 200  # this many rows decide whether a dataset asks for stories
_TEXT = datasets.Value("string")
_ROWS = {
    "all_words": ("all words", "{:.0%}"),
    "share_of_words": ("share of words", "{:.0%}"),
    "sentence": ("exact sentence", "{:.0%}"),
    "ended": ("ended", "{:.1%}"),
    "reward": ("reward", "{:.2f}"),
    "length": ("length in words", "{:.0f}"),
    "repeated_4grams": ("repeated 4-grams", "{:.1%}"),
    "overuse": ("overuse", "{:.1f}"),
    "variety": ("variety", "{:.0%}"),
}


def words_of(prompt: Prompt) -> list[str]:
    return words_and_sentence(prompt.instruction)[0]


def sentence_of(prompt: Prompt) -> str:
    return words_and_sentence(prompt.instruction)[1]


def guided(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return the prompts with the words and the sentence that guided decoding must use."""
    prompts = [replace(prompt, guidance=required_by(prompt.instruction)) for prompt in prompts]
    if not any(prompt.guidance for prompt in prompts):
        raise SproutError("--guide needs prompts with a line `Words: ...` or `Random sentence: ...`")
    return prompts


def mix_words(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """Give each prompt words from different stories, so that they are as unrelated as those of real requests."""
    rng = random.Random(seed)
    pool = [words_of(prompt) for prompt in prompts if words_of(prompt)]
    mixed = []
    for prompt in prompts:
        wanted = len(words_of(prompt))
        words: list[str] = []
        for donor in rng.sample(pool, min(len(pool), 2 * wanted)):
            fresh = [word for word in donor if word not in words]
            if fresh and len(words) < wanted:
                words.append(rng.choice(fresh))
        text = prompt.instruction
        line = re.search(r"(?m)^Words: (.*)$", text)
        if words and line:
            text = text[: line.start(1)] + ", ".join(words) + text[line.end(1) :]
        messages = [*prompt.messages[:-1], message("user", text)]
        mixed.append(Prompt(messages, None, prompt.template_kwargs, example=prompt.example))
    return mixed


class _StoryMetric(evaluate.Metric):
    inputs: dict[str, datasets.Value | datasets.List]

    def __init__(self, **options: object) -> None:
        super().__init__(**{"keep_in_memory": True, **options})  # so that two of them never share a cache file

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=datasets.Features(self.inputs))


class InstructionFollowing(_StoryMetric):
    """An `evaluate` metric of whether stories use the requested words and sentence, and end by themselves.

    Args:
        predictions: The stories. This and the other arguments go to `compute`, with one item for each story.
        words: The requested words.
        sentence: The requested sentence, or "" for none.
        ended: Whether the model ended the story itself.

    Example:
        >>> InstructionFollowing().compute(predictions=["A cat."], words=[["cat"]], sentence=[""], ended=[True])
    """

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
    """An `evaluate` metric of the signs of cheating: length, repetition, overuse of words, and variety across stories.

    Args:
        predictions: The stories. Both arguments go to `compute`, with one item for each story.
        words: The requested words.

    Example:
        >>> StoryQuality().compute(predictions=["A cat met a cat."], words=[["cat"]])
    """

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


class _StoryLayout(ReportLayout):
    def comparison(self, report: Json) -> list[list[str]]:
        (_, *names), *rows = super().comparison(report)
        return [["guided" if report["settings"].get("guide") else "unaided", *names], *rows]


LAYOUT = _StoryLayout(_ROWS, Path(__file__).with_name("stories.html.jinja"), {"highlight": highlight})


@dataclass
class EvaluationOptions(SuiteOptions, StoryRewardOptions):
    """The options of any evaluation, and those that only apply to stories."""

    protocol: Literal["default", "original"] = option(
        "default", "original: the first 20 story prompts that have both words and a sentence."
    )
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    sentence_rate: float = option(0.5, "The share of derived prompts that ask for a sentence.")
    extra_fields_rate: float = option(0.0, "The share of derived prompts with a rough Summary and more Features.")
    guide: bool = option(False, GUIDE_HELP)
    derive_instructions: bool | None = option(None, DERIVE_HELP)

    def reading(self) -> DataOptions:
        return DataOptions(
            validation_fraction=0,
            sentence_rate=self.sentence_rate,
            extra_fields_rate=self.extra_fields_rate,
            derive_instructions=True if self.stories and not self.prompts else self.derive_instructions,
        )

    @property
    def source(self) -> NameOrData:
        return self.prompts or self.stories or str(SAMPLE_STORIES)

    def is_for_stories(self) -> bool:
        data = self.open_prompts(self.source, keep_duplicates=True)
        split = "validation" if data.sources.validation else "train"
        rows = [item.row for item in stated_rows(data, StatedTask(self), [split], _SAMPLED_RECORDS, self.seed)]
        return mostly_ask_for_stories([as_prompt(row).instruction for row in rows])


class StorySuite(Suite):
    """A suite that scores stories by their instructions, and not against reference answers."""

    layout = LAYOUT
    main_score = "reward"
    options: EvaluationOptions

    def __init__(
        self,
        options: EvaluationOptions,
        sampling: Sampling,
        device_options: DeviceOptions | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__(options, sampling, device_options, task)
        if options.mix_words:
            self.prompts = mix_words(self.prompts, options.seed)
        if options.guide:
            self.prompts = guided(self.prompts)
        self.texts = self.texts or [prompt.answer[-1]["content"] for prompt in self.answered if prompt.answer]

    def open(self) -> tuple[str, OpenData]:
        return str(self.options.source), self.options.open_prompts(self.options.source, keep_duplicates=False)

    def has_long_answers(self, prompts: list[Prompt]) -> bool:
        return True

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        if self.options.protocol == "original":
            return [prompt for prompt in prompts if words_of(prompt) and sentence_of(prompt)][:_ORIGINAL_PROMPTS]
        return super().choose(prompts)

    def score_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        inputs = {"predictions": [story.text for story in written], "words": [words_of(prompt) for prompt in prompts]}
        asked = {"sentence": [sentence_of(prompt) for prompt in prompts], "ended": [story.ended for story in written]}
        samples = []
        for prompt, story in zip(prompts, written, strict=True):
            words, sentence = words_of(prompt), sentence_of(prompt)
            score = score_story(story.text, words, sentence, story.ended)
            fields = {"words": words, "sentence": sentence, "story": story.text}
            samples.append(fields | {"score": asdict(score) | {"reward": score.reward}})
        scores = InstructionFollowing().compute(**inputs, **asked) | StoryQuality().compute(**inputs)
        return {"scores": scores, "samples": samples}
