"""Guided decoding: lift the words that an answer still owes, more and more, until the model finds a place for them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from sprout_hf.errors import SproutError

WITHIN = 120  # tokens
REPEAT_PENALTY = 2.5

# In nats. The lift starts where a likely word is taken at its first good place, and ends where any word is taken.
_FIRST_LIFT, _LAST_LIFT = 1.0, 10.0
_PICKINESS = 2.0  # off the lift, for each nat by which a word would still be unlikely: it waits for a good place
_FRAGMENT = 2.0  # off the lift of a word's first token, which may as well begin another word
_COMMITMENT = 8.0  # for each token already written
_OPENING = 1 / 16  # of `within`, left to the model
_SENTENCE_END = re.compile(r"""(^|\n|[.!?。！？]["”’']?)\s*["“]?$""")
_TAIL = 8  # characters, enough for that pattern


@dataclass(frozen=True)
class Required:
    words: Sequence[str] = ()  # or phrases: whole, in any letter case
    sentence: str = ""  # exactly


@dataclass(frozen=True)
class _Spelling:
    tokens: list[int]
    spaced: bool  # it brings its own space
    opens_sentence: bool | None  # None where it may stand anywhere
    whole_start: bool  # its first token ends where a word does


class _Text:
    """A required word, phrase or sentence, and the ways to write it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, is_sentence: bool) -> None:
        self.text, self.is_sentence = text, is_sentence
        self.bounded = [not is_sentence and _needs_space(char) for char in (text[0], text[-1])]
        pattern = r"(?<!\w)" * self.bounded[0] + re.escape(text) + r"(?!\w)" * self.bounded[1]
        self.pattern = re.compile(pattern, 0 if is_sentence else re.IGNORECASE)
        capital = text[0].upper() + text[1:]
        forms = {text: True} if is_sentence else {text: None} if capital == text else {text: False, capital: True}
        self.spellings = []
        for form, opens_sentence in forms.items():
            for before, space in (("a", " "), ("a\n", "")):
                start, whole = (
                    tokenizer.encode(own, add_special_tokens=False) for own in (before, before + space + form)
                )
                tokens = (
                    whole[len(start) :]
                    if whole[: len(start)] == start
                    else tokenizer.encode(form, add_special_tokens=False)
                )
                if form not in tokenizer.decode([*start, *tokens], skip_special_tokens=True):
                    raise SproutError(f"this tokenizer cannot write {text!r} as plain text")
                first = str(tokenizer.decode(tokens[:1])).strip()
                whole_start = bool(first) and not re.match(r"\w", form[len(first) :])
                self.spellings.append(_Spelling(tokens, bool(space), opens_sentence, whole_start))

    def fitting(self, written: str) -> list[_Spelling]:
        """The spellings that may follow `written`."""
        opens_sentence = bool(_SENTENCE_END.search(written[-_TAIL:]))
        joins = (
            not written
            or bool(re.search(r"""(\s|(^|\s)["“(])$""", written[-2:]))
            or not _needs_space(self.text[0], True)
        )
        return [own for own in self.spellings if own.spaced != joins and own.opens_sentence in (None, opens_sentence)]


class Guide:
    """For one answer. It holds no state, so beams and retries may share it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        required: Required,
        stop_tokens: Collection[int],
        within: int = WITHIN,
        repeat_penalty: float = REPEAT_PENALTY,
    ) -> None:
        self.tokenizer, self.stops, self.within, self.repeat_penalty = (
            tokenizer,
            list(stop_tokens),
            within,
            repeat_penalty,
        )
        self.texts = [_Text(tokenizer, own.strip(), False) for own in dict.fromkeys(required.words) if own.strip()]
        self.texts += [_Text(tokenizer, required.sentence.strip(), True)] if required.sentence.strip() else []

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, required: Required | None, stop_tokens: Collection[int], room: int
    ) -> "Guide | None":
        """For an answer of at most `room` tokens."""
        return cls(tokenizer, required, stop_tokens, max(1, min(WITHIN, 2 * room // 3))) if required else None

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        """Change the `scores` of the token that follows the answer's `tokens`."""
        written = str(self.tokenizer.decode(tokens, skip_special_tokens=True))
        owed, changes = [], dict[int, float]()
        for text in self.texts:
            uses = list(text.pattern.finditer(written))
            if not uses:
                owed.append(text)
            elif len(uses) == 1 and uses[0].end() == len(written) and text.bounded[1]:  # "meet" must not become "meets"
                scores[_word_continuations(self.tokenizer, len(scores)).to(scores.device)] = -torch.inf
            else:
                changes |= dict.fromkeys(self._repeating(text, tokens, written), -self.repeat_penalty * len(uses))
        if owed:
            changes |= self._lifts(owed, tokens, written, scores.log_softmax(-1))
            changes |= dict.fromkeys(self.stops, -torch.inf)
        if changes:
            scores[list(changes)] += scores.new_tensor(list(changes.values()))

    def _repeating(self, text: _Text, tokens: list[int], written: str) -> list[int]:
        """The tokens that would use `text` again. The first of several words is left free."""
        if not text.is_sentence and " " not in text.text:
            return [own.tokens[0] for own in text.fitting(written)]
        return [own.tokens[count] for own in text.spellings if (count := self._written_of(text, own, tokens))]

    def _lifts(self, owed: list[_Text], tokens: list[int], written: str, logprobs: Tensor) -> dict[int, float]:
        wants_to_stop = int(logprobs.argmax()) in self.stops
        progress = max(len(tokens) / self.within, wants_to_stop)
        lift = _FIRST_LIFT + (_LAST_LIFT - _FIRST_LIFT) * progress if progress >= _OPENING else 0.0
        begun = [(self._written_of(text, own, tokens), own) for text in owed for own in text.spellings]
        count, spelling = max(begun, key=lambda pair: pair[0])
        if count:
            return {spelling.tokens[count]: lift + _COMMITMENT * (count - spelling.whole_start) * bool(lift)}
        starts = (own.tokens for text in owed for own in text.fitting(written))
        full = {first: lift - _FRAGMENT * bool(rest) for first, *rest in starts}
        return {
            token: max(0.0, own + _PICKINESS * min(0.0, float(logprobs[token]) + own)) for token, own in full.items()
        }

    def _written_of(self, text: _Text, spelling: _Spelling, tokens: list[int]) -> int:
        """How many of its tokens the answer ends with, begun in a fitting place."""
        for count in range(min(len(spelling.tokens) - 1, len(tokens)), 0, -1):
            if tokens[-count:] == spelling.tokens[:count]:
                before = str(self.tokenizer.decode(tokens[:-count], skip_special_tokens=True))
                return count if spelling in text.fitting(before) else 0
        return 0


class RequiredWordsLogitsProcessor(LogitsProcessor):
    """Make `generate` use some words or phrases, and an exact sentence.

    Args:
        words: One list for all prompts, or a list for each prompt of the batch.
        sentence: One for all prompts, or one for each.
        eos_token_id: Held back while anything is owed. By default every special token is.
        within: About how many new tokens it may take. Keep it well below `max_new_tokens`.
        repeat_penalty: In nats, against a required word for each time that it has been used.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        words: Sequence[str] | Sequence[Sequence[str]] = (),
        sentence: str | Sequence[str] = "",
        *,
        eos_token_id: int | Sequence[int] | None = None,
        within: int = WITHIN,
        repeat_penalty: float = REPEAT_PENALTY,
    ) -> None:
        flat = [own for own in words if isinstance(own, str)]
        if isinstance(words, str) or 0 < len(flat) < len(words):
            raise SproutError("words is a list of strings, or such a list for each prompt")
        if within < 1 or not 0 <= repeat_penalty < torch.inf:
            raise SproutError("within must be at least 1, and repeat_penalty a number that is not negative")
        lists = [flat] if len(flat) == len(words) else list(words)
        sentences = [sentence] if isinstance(sentence, str) else list(sentence) or [""]
        count = max(len(lists), len(sentences))
        if {len(lists), len(sentences)} - {1, count}:
            raise SproutError(f"there are words for {len(lists)} prompts, and sentences for {len(sentences)}")
        special = [token for token, own in tokenizer.added_tokens_decoder.items() if own.special]
        stops = special if eos_token_id is None else torch.tensor(eos_token_id).flatten().tolist()
        self._guides = [
            Guide(
                tokenizer,
                Required(lists[row % len(lists)], sentences[row % len(sentences)]),
                stops,
                within,
                repeat_penalty,
            )
            for row in range(count)
        ]
        self._prompts, self._longest = torch.empty(0, 0), 0

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        each, rest = divmod(len(input_ids), len(self._guides))  # beams, or `num_return_sequences`
        if rest:
            raise SproutError(
                f"there are words for {len(self._guides)} prompts, and the batch has {len(input_ids)} rows"
            )
        guided = scores.clone()
        for row, tokens in enumerate(self._answers(input_ids.cpu())):
            self._guides[row // each](tokens, guided[row])
        return cast(torch.FloatTensor, guided)

    def _answers(self, ids: Tensor) -> list[list[int]]:
        """`generate` does not say where a prompt ends. What does not go on from the last call is a new one."""
        start, length = self._prompts.shape[1], ids.shape[1]
        if not (start < length <= self._longest + 1 and torch.equal(ids[:, :start], self._prompts)):
            self._prompts, self._longest = ids.clone(), 0
        self._longest = max(self._longest, length)
        return ids[:, self._prompts.shape[1] :].tolist()


def _needs_space(char: str, or_sign: bool = False) -> bool:
    """Whether it is a letter or digit of a script that puts spaces between words: Thai and CJK do not."""
    unspaced = "\u0e00" <= char <= "\u0eff" or "\u3000" <= char <= "\u9fff"
    return not unspaced and (or_sign or char.isalnum())


@lru_cache(maxsize=4)
def _word_continuations(tokenizer: PreTrainedTokenizerBase, size: int) -> Tensor:
    """A mask of the tokens that would lengthen a word."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    texts = tokenizer.batch_decode([[*anchor, token] for token in range(min(size, len(tokenizer)))])
    return torch.tensor([bool(re.match(r" ?a\w", text)) for text in texts] + [False] * (size - len(texts)))
