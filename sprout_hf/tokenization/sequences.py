"""Turn rows into token ids and loss weights.

Training and inference both tokenize here, so a prompt at inference is always a prefix of what was trained.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from sprout_hf.errors import SproutError
from sprout_hf.model import SproutTokenizer
from sprout_hf.model.tokenization_sprout import CONTROL_TOKENS
from sprout_hf.tokenization.chat import ChatFormat, Exchange, any_of, omissions
from sprout_hf.tokenization.rows import Message, Note, Row, UnusableRecord, is_trained

IGNORE = -100
ANSWER_TOKENS = "answer_tokens"  # in a tokenizer's config: texts that are one token in an answer, with their ids

# Takes the user's last message and the text of each token of the answer, and returns those tokens' loss weights.
# Where a character spans several tokens, the last of them has its text and the others have none.
TokenWeigher = Callable[[str, list[str]], np.ndarray]

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD_START = re.compile(r"(?<=[!-~])(?= )")  # no token of Sprout's tokenizer spans such a position
_INSIDE_A_WORD = re.compile(r"(?<=\w)(?=\w)")
_CACHED_WORDS = 300_000
_SEVERAL = Note("the chat template rewrites earlier turns, so the answers of one conversation are separate examples")


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One sequence for the model. Position i reads `inputs[: i + 1]` and is scored on `targets[i]`."""

    inputs: np.ndarray
    targets: np.ndarray  # IGNORE where nothing is scored
    weights: np.ndarray  # one for each scored target
    positions: np.ndarray | None = None  # by default they count from 0

    @classmethod
    def from_tokens(cls, ids: Sequence[int] | np.ndarray, weights: Sequence[float] | np.ndarray) -> "TokenSequence":
        """Score each token that has a weight. The last token is only a target, so context + 1 of them fit."""
        ids, weights = np.asarray(ids, np.int64), np.asarray(weights, np.float32)[1:]
        return cls(ids[:-1], np.where(weights != 0, ids[1:], IGNORE), weights[weights != 0])

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True, slots=True)
class Tokens:
    """A tokenized row as it is stored, with the loss weight of each token."""

    ids: np.ndarray
    weights: np.ndarray

    def sequence(self) -> TokenSequence:
        return TokenSequence.from_tokens(self.ids, self.weights)


class TextCheck:
    """Refuses text that holds a control token, or bytes that could not be decoded."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else []
        tokens = {*CONTROL_TOKENS, *(token.content for token in added if token.special)} - {"<think>", "</think>"}
        self._control = re.compile("|".join(map(re.escape, sorted(tokens))))

    def __call__(self, text: str) -> None:
        match = self._control.search(text)
        if match:
            raise UnusableRecord(f"it holds the control token {match[0]}", "control_token")
        refuse_bad_bytes(text)


def refuse_bad_bytes(text: str) -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise UnusableRecord("it holds bytes that are not valid in the file's encoding, which --encoding sets")


class _WordCache(dict[str, list[int]]):
    """Maps a word to its token ids, and remembers them for short words."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> list[int]:
        ids = self._backend.encode(word, add_special_tokens=False).ids
        if len(self) < _CACHED_WORDS and len(word) < 64:
            self[word] = ids
        return ids


@dataclass
class _Chain:
    """Answers that can share one sequence, since the prompt of each continues the text so far."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    spans: list[slice] = field(default_factory=list)
    natural: bool = True  # whether `ids` are what the whole text would be tokenized to


class RowTokenizer:
    """Tokenizes rows and prompts with a tokenizer's chat template.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The most tokens in a row, which is at most the model's context + 1.
        every_turn: Train the assistant's turns in the prompt too.
        weigher: Gives the loss weights of the last answer's tokens.
        truncation: TRL's `truncation_mode`. Without one, a long row is unusable.
        whole_rows: Train the prompt's tokens too.
        date: The date for a template that prints it.
        embeddings: How many embeddings the model has. A token beyond them is an error.
        final_token: A token that is trained after the one that ends a conversation's last turn.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        every_turn: bool = False,
        weigher: TokenWeigher | None = None,
        truncation: str | None = None,
        whole_rows: bool = False,
        date: datetime | None = None,
        embeddings: int | None = None,
        final_token: int | None = None,
    ) -> None:
        self.tokenizer, self.max_length, self.chat = tokenizer, max_length, ChatFormat(tokenizer, date)
        self.every_turn, self.weigher, self.truncation, self.whole_rows = every_turn, weigher, truncation, whole_rows
        self.check, self.final_token = TextCheck(tokenizer), final_token
        self.separator: int = tokenizer.get_added_vocab().get("<|endoftext|>", tokenizer.eos_token_id)
        adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self.bos: int | None = tokenizer.bos_token_id if adds_bos else None
        self.embeddings = embeddings if embeddings and embeddings < len(tokenizer) else None
        self.answer_tokens = answer_tokens_of(tokenizer)
        self._whole_tokens = any_of([*self.answer_tokens, *tokenizer.get_added_vocab()])
        # Text repeats its words, so looking them up is several times faster than tokenizing it afresh.
        self._words = _WordCache(tokenizer.backend_tokenizer) if isinstance(tokenizer, SproutTokenizer) else None

    def text(self, text: str) -> list[int]:
        if self._words is None:
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        else:
            ids = list(itertools.chain.from_iterable(map(self._words.__getitem__, _WORD_START.split(text))))
        return self._check_embeddings(ids)

    def sequence(self, text: str) -> list[int]:
        """Return the ids of `text` after BOS or the separator, which is how a base model sees a new text begin."""
        return self._check_embeddings([self.separator if self.bos is None else self.bos]) + self.text(text)

    def prompt(self, messages: list[Message], row: Row | None = None) -> list[int]:
        """Return the ids from which the model answers `messages`, with any tools and the like that `row` has."""
        with _refusing_prompt():
            for turn in messages:
                self.check(turn["content"])
            return self.text(self.chat.prompt(messages, row or {}))

    def request(self, row: Row, notes: list[Note]) -> Tokens:
        """Tokenize a row's prompt, and refuse it if `max_length` leaves no tokens for an answer."""
        ids = self.text(text := self.chat.prompt(row["prompt"], row))
        if len(ids) + 1 >= self.max_length:
            raise UnusableRecord(
                f"its {len(ids)} tokens leave no room under the limit of {self.max_length}", "over_context"
            )
        notes += omissions(self.chat, row["prompt"], row, text)
        return Tokens(np.array(ids, np.int32), np.zeros(len(ids), np.float32))

    def plain_prompt(self, text: str) -> list[int]:
        with _refusing_prompt():
            self.check(text)
        return self.sequence(text)

    def row(self, row: Row, notes: list[Note] | None = None) -> tuple[Tokens, ...]:
        """Return a pair's chosen and rejected sequences, or else the one or more sequences that a row gives."""
        notes = [] if notes is None else notes
        if "text" in row:
            return self._fit([_window([*self.sequence(row["text"]), self.separator])], notes)
        if "completion" not in row:
            return self._fit([self._conversation(row, key, notes)[0] for key in ("chosen", "rejected")], notes)
        return tuple(self._fit([tokens], notes)[0] for tokens in self._conversation(row, "completion", notes))

    def windows(self, texts: Iterable[list[int]], length: int | None = None) -> Iterator[Tokens]:
        """Cut the ids of texts, each followed by the separator, into windows. Every token but BOS is a target once."""
        stream: list[int] = []
        length = length or self.max_length
        bos = None if self.bos == self.separator else self.bos  # a separator that is BOS also starts the next text
        for index, ids in enumerate(texts):
            with_bos = self.bos is not None and (index == 0 or bos is not None)
            stream += [*self.sequence("")[:with_bos], *ids, self.separator]
            starts = range(0, len(stream) - length + 1, length - 1)
            yield from (_window(stream[start : start + length], bos) for start in starts)
            del stream[: len(starts) * (length - 1)]
        if len(stream) > 1:
            yield _window(stream, bos)

    def pieces(self, before: list[int], ids: list[int]) -> list[str]:
        """Return the text of each of `ids`, as a `TokenWeigher` takes it."""
        stream = DecodeStream(before[-1:], skip_special_tokens=True)
        return [stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in ids]

    def _check_embeddings(self, ids: list[int]) -> list[int]:
        if self.embeddings and max(ids, default=0) >= self.embeddings:
            raise missing_embedding_error(self.tokenizer, max(ids), self.embeddings)
        return ids

    def _fit(self, sides: list[Tokens], notes: list[Note]) -> tuple[Tokens, ...]:
        """Truncate a sequence, or both sides of a pair, to `max_length`, or raise `UnusableRecord`."""
        excess = max(len(side.ids) for side in sides) - self.max_length
        if excess <= 0:
            return tuple(sides)
        # The sides of a pair lose the same start, so that they still share their prompt.
        kept = slice(excess, None) if self.truncation == "keep_end" else slice(self.max_length)
        sides = [Tokens(side.ids[kept], np.r_[np.float32(0), side.weights[kept][1:]]) for side in sides]
        if not self.truncation or not all(side.weights.any() for side in sides):
            raise UnusableRecord(
                f"{self.max_length + excess} tokens, over the limit of {self.max_length}", "over_context"
            )
        lost = "start" if self.truncation == "keep_end" else "end"
        notes.append(Note(f"its {lost} is cut off, to fit {self.max_length} tokens"))
        return tuple(sides)

    def _conversation(self, row: Row, key: str, notes: list[Note]) -> list[Tokens]:
        messages, first = row["prompt"] + row[key], len(row["prompt"])

        def has_span(index: int, turn: Message) -> bool:
            if self.whole_rows:  # everything is trained, so the spans before the last mark the turns to leave out
                return turn.get("weight") == 0 or index == len(messages) - 1
            asked = key == "completion" and (self.every_turn or turn.get("weight") == 1)
            return is_trained(turn) and (index >= first or asked)

        ends = [index + 1 for index, turn in enumerate(messages) if has_span(index, turn)]
        chains = [_Chain()]
        for exchange in self.chat.exchanges(messages, ends, row):
            if not self._extend(chains[-1], exchange):
                chains.append(_Chain())
                self._extend(chains[-1], exchange)
            if len(chains[-1].ids) > self.max_length and not self.truncation:
                break  # it will be dropped
        else:
            notes += omissions(self.chat, messages, row, "".join(chain.text for chain in chains))
        if len(chains) > 1:
            if self.whole_rows:
                raise UnusableRecord(
                    "the chat template rewrites the turns that are marked as not to be trained", "template"
                )
            notes.append(_SEVERAL)
        return [self._weighted(chain, messages[-2] if chain is chains[-1] else None) for chain in chains]

    def _extend(self, chain: _Chain, exchange: Exchange) -> bool:
        """Add the exchange to the chain if inference would reach its prompt from there, and return whether it did."""
        if not chain.natural or not exchange.prompt.startswith(chain.text):
            return False
        rest = exchange.prompt[len(chain.text) :]
        opening, following = self._cut_at_answer_tokens(exchange.answer)
        prompt, ids = self._after(chain.ids, rest), self._after(chain.ids, rest + opening)
        if ids[: len(prompt)] != prompt:  # a token formed across the boundary, which inference never sees
            ids, chain.natural = prompt + self._after([self.separator], opening), False
        ids += following
        chain.natural &= not following
        chain.spans.append(slice(len(chain.ids) + len(prompt), len(chain.ids) + len(ids)))
        chain.text = exchange.text
        chain.ids += ids
        return True

    def _cut_at_answer_tokens(self, answer: str) -> tuple[str, list[int]]:
        """Return the text before the first of the `answer_tokens`, and the ids from there on."""
        matches = [match for match in self._whole_tokens.finditer(answer) if match[0] in self.answer_tokens]
        # A rejected answer may be any text, and the label "no" must not be cut out of "know".
        matches = [match for match in matches if not any(_INSIDE_A_WORD.match(answer, edge) for edge in match.span())]
        starts, ids = [*(match.start() for match in matches), len(answer)], []
        for match, end in zip(matches, starts[1:], strict=True):
            ids += [self.answer_tokens[match[0]], *self._after([self.separator], answer[match.end() : end])]
        return answer[: starts[0]], ids

    def _after(self, ids: list[int], text: str) -> list[int]:
        """Tokenize `text` after the stop token that ends `ids`, since a text's start may be tokenized differently."""
        return self.text(f"{self.tokenizer.convert_ids_to_tokens(ids[-1])}{text}")[1:] if ids else self.text(text)

    def _weighted(self, chain: _Chain, request: Message | None) -> Tokens:
        weights, last = np.full(len(chain.ids), self.whole_rows, np.float32), chain.spans[-1]
        for span in chain.spans:
            weights[span] = not self.whole_rows
        weights[0], weights[last] = 0, 1
        if self.weigher and request:
            weights[last] = self.weigher(request["content"], self.pieces(chain.ids[: last.start], chain.ids[last]))
        final = [] if self.final_token is None else [self.final_token]
        return Tokens(np.array(chain.ids + final, np.int32), np.append(weights, np.ones(len(final), np.float32)))


def answer_tokens_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return tokenizer.init_kwargs.get(ANSWER_TOKENS) or {}


def missing_embedding_error(tokenizer: PreTrainedTokenizerBase, token: int, embeddings: int) -> SproutError:
    return SproutError(
        f"{tokenizer.name_or_path} has {len(tokenizer):,} tokens and {embeddings:,} embeddings, so none for "
        f"{tokenizer.convert_ids_to_tokens(token)!r}; train it with --resize_token_embeddings"
    )


@contextmanager
def _refusing_prompt() -> Iterator[None]:
    try:
        yield
    except UnusableRecord as problem:
        raise SproutError(f"the prompt is refused: {problem.cause}") from problem


def _window(ids: list[int], unscored: int | None = None) -> Tokens:
    """Give a weight of 1 to every token but the first and those whose id is `unscored`."""
    array = np.array(ids, np.int32)
    return Tokens(array, ((np.arange(len(ids)) > 0) & (array != unscored)).astype(np.float32))
