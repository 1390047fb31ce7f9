"""Rows to tokens. Training and inference both render prompts here, so one is always a prefix of the other."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from sprout_hf.data.records import Message, Row, Unusable
from sprout_hf.errors import SproutError
from sprout_hf.model import SproutTokenizer
from sprout_hf.model.tokenization_sprout import CONTROL_TOKENS

IGNORE = -100

# From the user's last message and the text of each token of the answer, to those tokens' weights in the loss.
TokenWeigher = Callable[[str, list[str]], np.ndarray]

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD_START = re.compile(r"(?<=[!-~])(?= )")  # no token of Sprout's pattern crosses such a place
_CACHED_WORDS = 300_000


@dataclass(frozen=True, slots=True)
class Document:
    """One sequence for the model. Position i reads `inputs[: i + 1]` and is scored on `targets[i]`."""

    inputs: np.ndarray
    targets: np.ndarray  # IGNORE where nothing is scored
    weights: np.ndarray  # one for each scored target
    positions: np.ndarray | None = None  # by default they count from 0

    @classmethod
    def from_tokens(cls, ids: Sequence[int] | np.ndarray, weights: Sequence[float] | np.ndarray) -> "Document":
        """Score each token that has a weight. The last token is only a target, so context + 1 of them fit."""
        ids, weights = np.asarray(ids, np.int64), np.asarray(weights, np.float32)[1:]
        return cls(ids[:-1], np.where(weights != 0, ids[1:], IGNORE), weights[weights != 0])

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True, slots=True)
class Tokens:
    """A row as it is stored: its ids, and each one's weight in the loss."""

    ids: np.ndarray
    weights: np.ndarray

    def document(self) -> Document:
        return Document.from_tokens(self.ids, self.weights)


class TextCheck:
    """Refuses text that would not stay text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else []
        tokens = {*CONTROL_TOKENS, *(token.content for token in added if token.special)}
        self._control = re.compile("|".join(map(re.escape, sorted(tokens))))

    def __call__(self, text: str) -> None:
        if found := self._control.search(text):
            raise Unusable(f"it holds the control token {found[0]}", "control_token")
        if not text.isascii() and _SURROGATE.search(text):
            raise Unusable("it holds bytes that are not valid in the file's encoding")


class _WordCache(dict[str, list[int]]):
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> list[int]:
        ids = self._backend.encode(word, add_special_tokens=False).ids
        if len(self) < _CACHED_WORDS and len(word) < 64:
            self[word] = ids
        return ids


class Encoder:
    """A tokenizer with its chat template and limit. `max_length` counts a row's tokens: at most context + 1."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        every_turn: bool = False,
        weigher: TokenWeigher | None = None,
        truncation: str | None = None,
        whole_rows: bool = False,
    ) -> None:
        """Without a `truncation`, TRL's `truncation_mode`, a long row is unusable. `whole_rows` scores prompts too."""
        self.tokenizer, self.max_length = tokenizer, max_length
        self.every_turn, self.weigher, self.truncation, self.whole_rows = every_turn, weigher, truncation, whole_rows
        self.check = TextCheck(tokenizer)
        self._special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special |= set(tokenizer.all_special_ids)
        known = "<|endoftext|>" in tokenizer.get_added_vocab()
        self.separator: int = tokenizer.get_added_vocab()["<|endoftext|>"] if known else tokenizer.eos_token_id
        # Text repeats its words, so looking them up is several times faster than tokenizing it afresh.
        self._words = _WordCache(tokenizer.backend_tokenizer) if isinstance(tokenizer, SproutTokenizer) else None

    def text(self, text: str) -> list[int]:
        if self._words is None:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return list(chain.from_iterable(map(self._words.__getitem__, _WORD_START.split(text))))

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids from which the model answers `messages`."""
        with _refusing_prompt():
            for turn in messages:
                self.check(turn["content"])
            return self.text(self._render(messages, add_generation_prompt=True))

    def plain_prompt(self, text: str) -> list[int]:
        """The ids from which a base model continues `text` as a new document."""
        with _refusing_prompt():
            self.check(text)
        return [self.separator, *self.text(text)]

    def row(self, row: Row) -> tuple[Tokens, ...]:
        """One sequence for a supervised or text row, and chosen and rejected for a pair."""
        if "text" in row:
            sequences = [_window([self.separator, *self.text(row["text"]), self.separator])]
        else:
            keys = ["completion"] if "completion" in row else ["chosen", "rejected"]
            sequences = [self._conversation(row["prompt"] + row[key]) for key in keys]
        if (excess := max(len(sequence.ids) for sequence in sequences) - self.max_length) <= 0:
            return tuple(sequences)
        # The sides of a pair lose the same start, so that they still share their prompt.
        kept = slice(excess, None) if self.truncation == "keep_end" else slice(self.max_length)
        sequences = [Tokens(own.ids[kept], np.r_[np.float32(0), own.weights[kept][1:]]) for own in sequences]
        if not self.truncation or not all(own.weights.any() for own in sequences):
            raise Unusable(f"{self.max_length + excess} tokens, over the limit of {self.max_length}", "over_context")
        return tuple(sequences)

    def windows(self, texts: Iterable[str], length: int | None = None) -> Iterator[Tokens]:
        """Texts, each followed by the separator, in consecutive windows. Every token but the first is a target once."""
        stream: list[int] = []
        length = length or self.max_length
        for text in texts:
            stream += [*self.text(text), self.separator]
            starts = range(0, len(stream) - length + 1, length - 1)
            yield from (_window(stream[start : start + length]) for start in starts)
            del stream[: len(starts) * (length - 1)]
        if len(stream) > 1:
            yield _window(stream)

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise SproutError(f"{self.tokenizer.name_or_path} has no chat template; use its instruct version")
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=add_generation_prompt, tokenize=False
                )
            )
        except TemplateError as error:
            raise Unusable(f"the chat template refuses it: {error}") from error

    def _conversation(self, messages: list[Message]) -> Tokens:
        start, ids = self._turn(messages)
        weights = np.zeros(len(ids), np.float32)
        weights[1 if self.whole_rows else start :] = 1
        for end in range(2, len(messages)) if self.every_turn else ():
            if messages[end - 1]["role"] == "assistant":
                turn_start, turn_ids = self._turn(messages[:end])
                if ids[: len(turn_ids)] != turn_ids:
                    raise Unusable("the chat template rewrites earlier turns, so only the last can be trained")
                weights[turn_start : len(turn_ids)] = 1
        if self.weigher:
            pieces = self.tokenizer.backend_tokenizer.decode_batch([[token] for token in ids[start:]])
            weights[start:] = self.weigher(messages[-2]["content"], pieces)
        return Tokens(np.array(ids, np.int32), weights)

    def _turn(self, messages: list[Message]) -> tuple[int, list[int]]:
        """The ids up to the last answer's stop token, and where that answer starts."""
        prompt = self._render(messages[:-1], add_generation_prompt=True)
        whole = self._render(messages).rstrip()
        if not whole.startswith(prompt):
            raise Unusable("the chat template's prompt is not the start of its whole conversation")
        prompt_ids, ids = self.text(prompt), self.text(whole)
        if ids[: len(prompt_ids)] != prompt_ids:  # a token formed across the boundary, which inference never sees
            ids = prompt_ids + self.text(whole[len(prompt) :])
        if ids[-1] not in self._special:
            ids.append(self.tokenizer.eos_token_id)
        return len(prompt_ids), ids


@contextmanager
def _refusing_prompt() -> Iterator[None]:
    try:
        yield
    except Unusable as problem:
        raise SproutError(f"the prompt is refused: {problem.cause}") from problem


def _window(ids: list[int]) -> Tokens:
    return Tokens(np.array(ids, np.int32), (np.arange(len(ids)) > 0).astype(np.float32))
