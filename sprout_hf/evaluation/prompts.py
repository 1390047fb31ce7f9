"""Prompts from any file that the reader takes, and a model's stories for them."""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sprout_hf.data.corpus import Corpus, Purpose
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.messages import message
from sprout_hf.data.options import DataOptions
from sprout_hf.data.records import Message, Row
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.stories import parse_instruction, split_words
from sprout_hf.errors import SproutError
from sprout_hf.inference.loading import context_of, stop_tokens
from sprout_hf.inference.sampler import Sampling, sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    answer: list[Message] | None = None  # the data's own, if it has one

    @property
    def instruction(self) -> str:
        return self.messages[-1]["content"]

    @property
    def words(self) -> list[str]:
        return split_words(parse_instruction(self.instruction).get("words", ""))

    @property
    def sentence(self) -> str:
        return parse_instruction(self.instruction).get("sentence", "")


@dataclass(frozen=True)
class Story:
    text: str
    ended: bool
    seed: list[int]


def open_whole(name: str, purpose: Purpose, split: str, seed: int = 0, **options: Any) -> Corpus:
    """A corpus that keeps the splits that it has, and makes no new one."""
    return Corpus([name], purpose, DataOptions(validation_fraction=0, **options), seed=seed, splits=[split])


def read_rows(corpus: Corpus, split: str) -> Iterator[Row]:
    """The rows of `split` where the data has it, and otherwise all of them."""
    split = split if corpus.sources[split] else next(other for other in SPLITS if corpus.sources[other])
    try:
        yield from (example.row for example in corpus.examples(split))
    finally:
        for line in corpus.tallies[split].describe_drops():
            logger.warning("Dropped: %s", line)
    if not corpus.tallies[split].kept:
        raise corpus.nothing_usable(split)


def as_prompt(row: Row) -> Prompt:
    return Prompt(row["prompt"], row.get("completion") or row.get("chosen"))


def mix_words(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """Give each prompt its words from different stories, as unrelated as real requests are."""
    rng, pool = random.Random(seed), [prompt.words for prompt in prompts if prompt.words]
    mixed = []
    for prompt in prompts:
        words: list[str] = []
        for donor in rng.sample(pool, min(len(pool), 2 * len(prompt.words))):
            if len(words) < len(prompt.words) and (fresh := [word for word in donor if word not in words]):
                words.append(rng.choice(fresh))
        line = re.search(r"(?m)^Words: (.*)$", prompt.instruction)
        text = prompt.instruction
        text = text[: line.start(1)] + ", ".join(words) + text[line.end(1) :] if line and words else text
        mixed.append(Prompt([*prompt.messages[:-1], message("user", text)]))
    return mixed


def fitting(prompts: Sequence[Prompt], model: Any, tokenizer: Any) -> list[Prompt]:
    """The prompts that leave this model room to answer."""
    encoder = Encoder(tokenizer, context_of(model.config))
    kept = [prompt for prompt in prompts if len(encoder.prompt(prompt.messages)) < encoder.max_length]
    if not kept:
        raise SproutError(f"no prompt fits the context of {encoder.max_length} tokens")
    if len(kept) < len(prompts):
        logger.warning(
            "Dropped: %d prompts that fill the context of %d tokens", len(prompts) - len(kept), encoder.max_length
        )
    return kept


def write_stories(
    model: Any, tokenizer: Any, prompts: Sequence[Prompt], sampling: Sampling, seed: int, each: int = 1
) -> list[list[Story]]:
    """`each` stories for every prompt. Story j of prompt i has the seed `[seed, i, j]`."""
    encoder, stops = Encoder(tokenizer, context_of(model.config)), stop_tokens(model, tokenizer)
    ids = [tokens for prompt in prompts for tokens in [encoder.prompt(prompt.messages)] * each]
    seeds = [[seed, index, draw] for index in range(len(prompts)) for draw in range(each)]
    stories = []
    for completion, own_seed in zip(sample(model, ids, seeds, sampling, stops), seeds, strict=True):
        text = tokenizer.decode(completion.tokens[:-1] if completion.stopped else completion.tokens)
        # A base model's <|endoftext|> stops the sampling, but it is not the end of an answer.
        plain_end = completion.tokens[-1] == encoder.separator != tokenizer.eos_token_id
        stories.append(Story(text, completion.stopped and not plain_end, own_seed))
    return [stories[start : start + each] for start in range(0, len(stories), each)]
