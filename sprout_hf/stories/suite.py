"""Evaluate models on prompts for stories."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Literal

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.sampler import Sampling
from sprout_hf.evaluation.prompts import Answer, Prompt, as_prompt
from sprout_hf.evaluation.suite import Suite, SuiteOptions
from sprout_hf.loading.devices import Placement
from sprout_hf.options import option
from sprout_hf.storage import Json
from sprout_hf.stories.format import ask_for_stories
from sprout_hf.stories.metrics import InstructionFollowing, StoryQuality
from sprout_hf.stories.prompts import DERIVE_HELP, GUIDE_HELP, guided, mix_words, sentence_of, words_of
from sprout_hf.stories.report import LAYOUT
from sprout_hf.stories.scoring import score_story

STORY_FLAGS = ("protocol", "mix_words", "sentence_rate", "extra_fields_rate", "guide")
_ORIGINAL_PROMPTS = 20
_SAMPLED_RECORDS = 200


@dataclass
class EvaluationOptions(SuiteOptions):
    protocol: Literal["default", "original"] = option(
        "default", "original: the first 20 story prompts that have both words and a sentence."
    )
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    sentence_rate: float = option(0.5, "The share of derived prompts that ask for a sentence.")
    extra_fields_rate: float = option(0.0, "The share of derived prompts with a rough Summary and more Features.")
    guide: bool = option(False, GUIDE_HELP)
    derive_instructions: bool | None = option(None, DERIVE_HELP)

    def reading(self) -> DataOptions:
        rates = (self.sentence_rate, self.extra_fields_rate)
        derives = True if self.stories and not self.prompts else self.derive_instructions
        return DataOptions(
            validation_fraction=0, sentence_rate=rates[0], extra_fields_rate=rates[1], derive_instructions=derives
        )

    @property
    def source(self) -> str:
        return self.prompts or self.stories or str(SAMPLE_STORIES)

    def is_for_stories(self) -> bool:
        corpus = self.open_prompts(self.source, keep_duplicates=True)
        rows = corpus.rows("validation" if corpus.sources["validation"] else "train", _SAMPLED_RECORDS)
        return ask_for_stories([as_prompt(row).instruction for row in rows])


class StorySuite(Suite):
    layout = LAYOUT
    main_score = "reward"
    options: EvaluationOptions

    def __init__(self, options: EvaluationOptions, sampling: Sampling, placement: Placement | None = None) -> None:
        super().__init__(options, sampling, placement)
        self.prompts = mix_words(self.answered, options.seed) if options.mix_words else self.answered
        self.prompts = guided(self.prompts) if options.guide else self.prompts
        self.texts = self.texts or [prompt.answer[-1]["content"] for prompt in self.answered if prompt.answer]

    def open(self) -> tuple[str, Corpus]:
        return self.options.source, self.options.open_prompts(self.options.source, keep_duplicates=False)

    def has_long_answers(self, prompts: list[Prompt]) -> bool:
        return True

    def choose(self, prompts: list[Prompt]) -> list[Prompt]:
        if self.options.protocol == "original":
            return list(islice((own for own in prompts if words_of(own) and sentence_of(own)), _ORIGINAL_PROMPTS))
        return super().choose(prompts)

    def judge_answers(self, prompts: Sequence[Prompt], written: Sequence[Answer]) -> Json:
        inputs = {"predictions": [story.text for story in written], "words": [words_of(prompt) for prompt in prompts]}
        asked = {"sentence": [sentence_of(prompt) for prompt in prompts], "ended": [story.ended for story in written]}
        samples = []
        for prompt, story in zip(prompts, written, strict=True):
            score = score_story(story.text, words := words_of(prompt), sentence := sentence_of(prompt), story.ended)
            fields = {"words": words, "sentence": sentence, "story": story.text}
            samples.append(fields | {"score": asdict(score) | {"reward": score.reward}})
        scores = InstructionFollowing().compute(**inputs, **asked) | StoryQuality().compute(**inputs)
        return {"scores": scores, "samples": samples}
