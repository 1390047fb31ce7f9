"""Prompts for stories, and what each asks for."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from sprout_hf.data.messages import message
from sprout_hf.engine.guiding import Required
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.prompts import Prompt
from sprout_hf.stories.format import parse_instruction, split_words

GUIDE_HELP = "Steer the decoding to use the words and the sentence that are asked for."
DERIVE_HELP = "Take plain texts for stories, and make prompts from them. By default only if they look like stories."


def words_of(prompt: Prompt) -> list[str]:
    return split_words(parse_instruction(prompt.instruction).get("words", ""))


def sentence_of(prompt: Prompt) -> str:
    return parse_instruction(prompt.instruction).get("sentence", "")


def required_by(instruction: str) -> Required | None:
    asked = parse_instruction(instruction)
    words, sentence = split_words(asked.get("words", "")), asked.get("sentence", "")
    return Required(words, sentence) if words or sentence else None


def guided(prompts: Sequence[Prompt]) -> list[Prompt]:
    prompts = [replace(prompt, required=required_by(prompt.instruction)) for prompt in prompts]
    if not any(prompt.required for prompt in prompts):
        raise SproutError("--guide needs prompts with a line `Words: ...` or `Random sentence: ...`")
    return prompts


def mix_words(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """Give each prompt its words from different stories, as unrelated as real requests are."""
    rng, pool = random.Random(seed), [words_of(prompt) for prompt in prompts if words_of(prompt)]
    mixed = []
    for prompt in prompts:
        words: list[str] = []
        for donor in rng.sample(pool, min(len(pool), 2 * len(words_of(prompt)))):
            if len(words) < len(words_of(prompt)) and (fresh := [word for word in donor if word not in words]):
                words.append(rng.choice(fresh))
        line = re.search(r"(?m)^Words: (.*)$", prompt.instruction)
        text = prompt.instruction
        text = text[: line.start(1)] + ", ".join(words) + text[line.end(1) :] if line and words else text
        mixed.append(
            Prompt([*prompt.messages[:-1], message("user", text)], None, prompt.for_template, case=prompt.case)
        )
    return mixed
