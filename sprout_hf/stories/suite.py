"""Evaluate models side by side on the same prompts, seeds and stories."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, blame
from sprout_hf.evaluation.losses import base_loss, instruction_loss, judge_loss
from sprout_hf.evaluation.prompts import Prompt, as_prompt, fitting, read_rows, write_answers
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import load_placed, weights_hash
from sprout_hf.loading.names import locate
from sprout_hf.options import option
from sprout_hf.storage import Json, public_name
from sprout_hf.stories.metrics import InstructionFollowing, StoryQuality
from sprout_hf.stories.prompts import mix_words, open_whole, sentence_of, words_of
from sprout_hf.stories.scoring import score_story

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_ORIGINAL_PROMPTS = 20


@dataclass
class EvaluationOptions:
    prompts: str | None = option(None, "A file or folder of prompts, or of stories to derive them from.")
    stories: str | None = option(None, "Plain stories for the base loss. By default the prompts' own answers.")
    num_prompts: int = option(200, "How many prompts to take from the start.")
    protocol: Literal["default", "original"] = option(
        "default", "original: the first 20 prompts that have both words and a sentence."
    )
    half: Literal["first", "second"] | None = option(
        None, "Use the first or the second half of the data: one to choose on, and one to report on."
    )
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    sentence_rate: float = option(0.5, "The share of derived prompts that ask for a sentence.")
    extra_fields_rate: float = option(0.0, "The share of derived prompts with a rough Summary and more Features.")
    judge: str | None = option(None, "A model whose loss on the stories measures their fluency.")
    seed: int = option(0, "The seed of the samples, and of derived prompts.")


class Suite:
    def __init__(self, options: EvaluationOptions, sampling: Sampling, placement: Placement | None = None) -> None:
        if options.num_prompts < 1:
            raise SproutError("--num_prompts must be at least 1")
        self.options, self.sampling, self.placement = options, sampling, placement or Placement()
        self.source = options.prompts or options.stories or str(SAMPLE_STORIES)
        derivation = {name: getattr(options, name) for name in ("sentence_rate", "extra_fields_rate")}
        corpus = open_whole(self.source, "prompts", "validation", options.seed, **derivation)
        self.held_out = bool(corpus.sources["validation"])
        prompts = self._part(map(as_prompt, read_rows(corpus, "validation")))
        count = options.num_prompts
        if options.protocol == "original":
            prompts, count = (
                (prompt for prompt in prompts if words_of(prompt) and sentence_of(prompt)),
                _ORIGINAL_PROMPTS,
            )
        self.answered: list[Prompt] = list(islice(prompts, count))
        if not self.answered:
            raise SproutError(f"{self.source} has no prompt for this evaluation")
        if len(self.answered) < count:
            logger.info("%s has only %d prompts.", public_name(self.source), len(self.answered))
        self.prompts = mix_words(self.answered, options.seed) if options.mix_words else self.answered
        if options.stories:
            rows = read_rows(open_whole(options.stories, "text", "validation"), "validation")
            self.stories = list(self._part(row["text"] for row in rows))
        else:
            self.stories = [prompt.answer[-1]["content"] for prompt in self.answered if prompt.answer]
        self.judge = load_placed(options.judge, self.placement) if options.judge else None

    def _part(self, items: Iterable[Item]) -> Iterable[Item]:
        if self.options.half is None:
            return items
        items = list(items)
        return items[: len(items) // 2] if self.options.half == "first" else items[len(items) // 2 :]

    def evaluate(self, name: str, label: str | None = None) -> Json:
        logger.info("Evaluating %s on %d prompts.", label or name, len(self.prompts))
        model, tokenizer = load_placed(name, self.placement)
        prompts = fitting(self.prompts, model, tokenizer)
        stories = [own[0] for own in write_answers(model, tokenizer, prompts, self.sampling, self.options.seed)]
        texts = [story.text for story in stories]
        inputs = {"predictions": texts, "words": [words_of(prompt) for prompt in prompts]}
        asked = {"sentence": [sentence_of(prompt) for prompt in prompts], "ended": [story.ended for story in stories]}
        scores = InstructionFollowing().compute(**inputs, **asked) | StoryQuality().compute(**inputs)
        if self.judge:
            scores["judge_loss"] = judge_loss(*self.judge, texts)
        scores |= base_loss(model, tokenizer, self.stories) if self.stories else {}
        scores |= instruction_loss(model, tokenizer, self.answered)
        samples = [
            {
                "prompt": prompt.messages,
                "words": words_of(prompt),
                "sentence": sentence_of(prompt),
                "story": story.text,
                "seed": story.seed,
                "score": asdict(score_story(story.text, words_of(prompt), sentence_of(prompt), story.ended)),
            }
            for prompt, story in zip(prompts, stories, strict=True)
        ]
        return {
            "name": label or (str(Path(*Path(name).parts[-2:])) if Path(name).is_absolute() else name),
            "sha256": weights_hash(model),
            "scores": scores,
            "curves": _loss_curves(Path(locate(name))),
            "samples": samples,
        }

    def report(self, results: Sequence[Json]) -> Json:
        """The results with what they were measured on, and each one's base loss against the first's."""
        for result in results[1:]:
            if first := results[0]["scores"].get("bits_per_byte"):  # by bytes, so that tokenizers may differ
                result["scores"]["base_loss_change"] = result["scores"]["bits_per_byte"] / first - 1
        settings = asdict(self.sampling) | asdict(self.options) | {"prompts": self.source}
        settings |= {key: public_name(settings[key]) for key in ("prompts", "stories", "judge") if settings[key]}
        hashes = {
            "prompts": content_hash([prompt.messages for prompt in self.prompts]),
            "stories": content_hash(self.stories),
        }
        return {"settings": settings, "data_sha256": hashes, "models": list(results)}


def content_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _loss_curves(folder: Path) -> dict[str, list[list[float]]]:
    if not (path := folder / "metrics.jsonl").is_file():
        return {}
    with blame(f"cannot read {path}"):
        lines = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        return {
            name: [[float(line["step"]), float(line[name])] for line in lines if line.get(name) is not None]
            for name in ("loss", "eval_loss")
        }
