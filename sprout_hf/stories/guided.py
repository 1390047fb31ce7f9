"""Guided decoding: boost the required words that an answer still lacks, more and more, until the model uses them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from sprout_hf.engine.sampler import Processor
from sprout_hf.errors import SproutError
from sprout_hf.stories.instructions import words_and_sentence

WITHIN = 120  # the number of tokens over which the boost grows from its first value to its last
REPEAT_PENALTY = 2.5

# Boosts are in nats. The first lets a likely word in at its first good place, and the last lets any word in.
_FIRST_BOOST, _LAST_BOOST = 1.0, 10.0
_PICKINESS = 2.0  # taken off the boost for each nat by which a word would still be unlikely, so it awaits a good place
_FRAGMENT = 2.0  # taken off the boost of the first of several tokens, which might also begin another word
_COMMITMENT = 8.0  # added to the boost for each token of the word that is already written
_OPENING = 1 / 16  # this fraction of `within` has no boost, so that the model writes its own opening
_SENTENCE_END = re.compile(r"""(^|\n|[.!?。！？]["”’']?)\s*["“]?$""")
_TAIL = 8  # how many final characters `_SENTENCE_END` is matched against


@dataclass(frozen=True)
class Required:
    """What an answer must hold. A prompt carries it as its `guidance`."""

    words: Sequence[str] = ()  # words or phrases, which must appear whole, in any letter case
    sentence: str = ""  # must appear exactly

    def processor(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int], max_tokens: int) -> "Guide":
        """Return a guide for an answer of at most `max_tokens`."""
        within = max(1, min(WITHIN, 2 * max_tokens // 3))
        return Guide(tokenizer, self, stop_tokens, within)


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
        self.ends_a_word = not is_sentence and _needs_space(text[-1])
        pattern = re.escape(text)
        if not is_sentence and _needs_space(text[0]):
            pattern = rf"(?<!\w){pattern}"
        if self.ends_a_word:
            pattern = rf"{pattern}(?!\w)"
        self.pattern = re.compile(pattern, 0 if is_sentence else re.IGNORECASE)
        capital = text[0].upper() + text[1:]
        forms: dict[str, bool | None] = {text: False, capital: True}
        if is_sentence or capital == text:
            forms = {text: True if is_sentence else None}
        self.spellings = []
        for form, opens_sentence in forms.items():
            for before, space in (("a", " "), ("a\n", "")):
                start = tokenizer.encode(before, add_special_tokens=False)
                whole = tokenizer.encode(before + space + form, add_special_tokens=False)
                tokens = whole[len(start) :]
                if whole[: len(start)] != start:
                    tokens = tokenizer.encode(form, add_special_tokens=False)
                if form not in tokenizer.decode([*start, *tokens], skip_special_tokens=True):
                    raise SproutError(f"this tokenizer cannot write {text!r} as plain text")
                first = str(tokenizer.decode(tokens[:1])).strip()
                whole_start = bool(first) and not re.match(r"\w", form[len(first) :])
                self.spellings.append(_Spelling(tokens, bool(space), opens_sentence, whole_start))

    def fitting(self, written: str) -> list[_Spelling]:
        """Return the spellings that may follow `written`."""
        opens_sentence = bool(_SENTENCE_END.search(written[-_TAIL:]))
        joins = (
            not written
            or bool(re.search(r"""(\s|(^|\s)["“(])$""", written[-2:]))
            or not _needs_space(self.text[0], or_symbol=True)
        )
        spellings = (spelling for spelling in self.spellings if spelling.spaced != joins)
        return [spelling for spelling in spellings if spelling.opens_sentence in (None, opens_sentence)]


class Guide(Processor):
    """Guided decoding for one answer. It holds no state, so beams and retries may share it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        required: Required,
        stop_tokens: Collection[int],
        within: int = WITHIN,
        repeat_penalty: float = REPEAT_PENALTY,
    ) -> None:
        self.tokenizer, self.stops = tokenizer, list(stop_tokens)
        self.within, self.repeat_penalty = within, repeat_penalty
        self.texts = [_Text(tokenizer, word.strip(), False) for word in dict.fromkeys(required.words) if word.strip()]
        if required.sentence.strip():
            self.texts.append(_Text(tokenizer, required.sentence.strip(), True))

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        """Change the `scores` of the token that follows the answer's `tokens`."""
        written = str(self.tokenizer.decode(tokens, skip_special_tokens=True))
        missing = []
        changes: dict[int, float] = {}
        for text in self.texts:
            uses = list(text.pattern.finditer(written))
            if not uses:
                missing.append(text)
            elif len(uses) == 1 and uses[0].end() == len(written) and text.ends_a_word:
                # "meet" must not become "meets".
                scores[_word_continuations(self.tokenizer, len(scores)).to(scores.device)] = -torch.inf
            else:
                changes |= dict.fromkeys(self._repeating(text, tokens, written), -self.repeat_penalty * len(uses))
        if missing:
            changes |= self._boosts(missing, tokens, written, scores.log_softmax(-1))
            changes |= dict.fromkeys(self.stops, -torch.inf)
        if changes:
            scores[list(changes)] += scores.new_tensor(list(changes.values()))

    def _repeating(self, text: _Text, tokens: list[int], written: str) -> list[int]:
        """Return the tokens that would use `text` again. A phrase or sentence counts only once it has been begun."""
        if not text.is_sentence and " " not in text.text:
            return [spelling.tokens[0] for spelling in text.fitting(written)]
        begun = ((self._tokens_written(text, spelling, tokens), spelling) for spelling in text.spellings)
        return [spelling.tokens[count] for count, spelling in begun if count]

    def _boosts(self, missing: list[_Text], tokens: list[int], written: str, logprobs: Tensor) -> dict[int, float]:
        """Return the boost of each token that would continue a missing text, or else begin one."""
        wants_to_stop = int(logprobs.argmax()) in self.stops
        progress = max(len(tokens) / self.within, wants_to_stop)
        boost = _FIRST_BOOST + (_LAST_BOOST - _FIRST_BOOST) * progress if progress >= _OPENING else 0.0
        begun = [
            (self._tokens_written(text, spelling, tokens), spelling) for text in missing for spelling in text.spellings
        ]
        count, spelling = max(begun, key=lambda pair: pair[0])
        if count:
            committed = count - 1 if spelling.whole_start else count
            return {spelling.tokens[count]: boost + _COMMITMENT * committed if boost else 0.0}
        starts = (spelling.tokens for text in missing for spelling in text.fitting(written))
        full = {first: boost - _FRAGMENT if rest else boost for first, *rest in starts}
        shortfall = {token: min(0.0, float(logprobs[token]) + value) for token, value in full.items()}
        return {token: max(0.0, value + _PICKINESS * shortfall[token]) for token, value in full.items()}

    def _tokens_written(self, text: _Text, spelling: _Spelling, tokens: list[int]) -> int:
        """Return how many of the spelling's first tokens end the answer, or 0 if they began where it does not fit."""
        for count in range(min(len(spelling.tokens) - 1, len(tokens)), 0, -1):
            if tokens[-count:] == spelling.tokens[:count]:
                before = str(self.tokenizer.decode(tokens[:-count], skip_special_tokens=True))
                return count if spelling in text.fitting(before) else 0
        return 0


class RequiredWordsLogitsProcessor(LogitsProcessor):
    """Make `generate` use some words or phrases, and an exact sentence.

    Args:
        tokenizer: The model's tokenizer.
        words: One list of words or phrases for all prompts, or a list for each prompt of the batch.
        sentence: One sentence for all prompts, or one for each.
        eos_token_id: The tokens that are held back while any text is missing. By default, every special token.
        within: About how many new tokens it may take to use them all. Keep it well below `max_new_tokens`.
        repeat_penalty: The penalty on a required word, in nats, for each time that it has been used.

    Example:
        >>> processor = RequiredWordsLogitsProcessor(tokenizer, ["lantern", "ice cream"], "The door was open.")
        >>> model.generate(**inputs, max_new_tokens=300, logits_processor=[processor])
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
        flat = [word for word in words if isinstance(word, str)]
        if isinstance(words, str) or 0 < len(flat) < len(words):
            raise SproutError("words is a list of strings, or such a list for each prompt")
        if within < 1 or not 0 <= repeat_penalty < torch.inf:
            raise SproutError("within must be at least 1, and repeat_penalty a number that is not negative")
        lists = [flat] if len(flat) == len(words) else list(words)
        sentences = [sentence] if isinstance(sentence, str) else list(sentence) or [""]
        count = max(len(lists), len(sentences))
        if {len(lists), len(sentences)} - {1, count}:
            raise SproutError(f"there are words for {len(lists)} prompts, and sentences for {len(sentences)}")
        special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
        stops = special if eos_token_id is None else torch.tensor(eos_token_id).flatten().tolist()
        required = [Required(lists[row % len(lists)], sentences[row % len(sentences)]) for row in range(count)]
        self._guides = [Guide(tokenizer, texts, stops, within, repeat_penalty) for texts in required]
        self._prompts, self._longest = torch.empty(0, 0), 0

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        each, rest = divmod(len(input_ids), len(self._guides))  # a prompt has a row for each beam or returned sequence
        if rest:
            raise SproutError(
                f"there are words for {len(self._guides)} prompts, and the batch has {len(input_ids)} rows"
            )
        guided = scores.clone()
        for row, tokens in enumerate(self._answers(input_ids.cpu())):
            self._guides[row // each](tokens, guided[row])
        return cast(torch.FloatTensor, guided)

    def _answers(self, ids: Tensor) -> list[list[int]]:
        """Return each row's tokens after its prompt.

        `generate` does not say where a prompt ends, so input that does not continue the last call is a new prompt.
        """
        start, length = self._prompts.shape[1], ids.shape[1]
        if not (start < length <= self._longest + 1 and torch.equal(ids[:, :start], self._prompts)):
            self._prompts, self._longest = ids.clone(), 0
        self._longest = max(self._longest, length)
        return ids[:, self._prompts.shape[1] :].tolist()


def _needs_space(char: str, or_symbol: bool = False) -> bool:
    """Return whether `char` is a letter or digit (with `or_symbol`, anything) outside unspaced scripts, like CJK."""
    unspaced = "\u0e00" <= char <= "\u0eff" or "\u3000" <= char <= "\u9fff"
    return not unspaced and (or_symbol or char.isalnum())


@lru_cache(maxsize=4)
def _word_continuations(tokenizer: PreTrainedTokenizerBase, size: int) -> Tensor:
    """Return a mask of the tokens that would lengthen a word."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    texts = tokenizer.batch_decode([[*anchor, token] for token in range(min(size, len(tokenizer)))])
    return torch.tensor([bool(re.match(r" ?a\w", text)) for text in texts] + [False] * (size - len(texts)))


GUIDE_HELP = "Steer the decoding to use the words and the sentence that are asked for."


def required_by(instruction: str) -> Required | None:
    words, sentence = words_and_sentence(instruction)
    return Required(words, sentence) if words or sentence else None
