"""Derive instructions from a story that has none."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sprout_hf.stories.instructions import DRILL_TASK, STORY_TASK, word_pattern

WORDS_PER_STORY = 3

_END = r"""[.!?]++["”’']?(?=\s++["“]?[A-Z]|\s*$)"""
_SENTENCE = re.compile(rf"\S(?:{_END}|[^\n]*?(?:(?<![.!?]){_END}|$))", re.MULTILINE)  # a run of dots is tried once
_WORD = re.compile(r"(?<![\w'’-])[^\W\d_]{3,}(?![\w'’-])")
_PADDED_WORD = re.compile(r"(?<!\w)(\w++) (?=([^\W\d_]{3,})( \w+|[.,!?]))")
_OPENING = re.compile(r"^(Once upon a time|Once|One day),? (there (was|were|lived) )?")
_OTHER_FEATURES = ("BadEnding", "Conflict", "Foreshadowing", "MoralValue", "Twist")  # TinyStoriesInstruct's tags
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """about above after again against all along also always and another any anymore anything are around asked
        away back because been before being both but came can cannot come could day did does doing done down each
        else even ever every everyone everything for from get gets goes going got had has have having her here hers
        herself him himself his how into its itself just let like made make many may maybe might more most much must
        myself named never next not nothing now off okay once one only onto other others our out over own really
        said same saw say says she should some someone something soon still such than that the their them themselves
        then there these they thing things this those though through time too took until upon very want wanted was
        went were what when where which while who why will with without would yes yet you your yourself""",
    )
)


def split_sentences(story: str) -> list[str]:
    return [sentence.rstrip() for sentence in _SENTENCE.findall(story)]


@dataclass(frozen=True)
class Derived:
    """A derived instruction, as its first line and its fields, and the story that answers it."""

    task: str
    fields: dict[str, str]
    story: str


def content_words(text: str) -> list[str]:
    """Return the distinct words, in order, leaving out function words and names, which are told by their capital."""
    words = dict.fromkeys(_WORD.findall(text))
    return [word for word in words if word == word.lower() and word not in _FUNCTION_WORDS]


class WordSlots:
    """The words that a corpus puts between the same two neighbours, which can therefore replace each other."""

    def __init__(self, stories: Iterable[str]) -> None:
        slots = defaultdict(set)
        for story in stories:
            for before, word, after in _PADDED_WORD.findall(story):
                if word.islower() and word not in _FUNCTION_WORDS:
                    slots[before, after].add(word)
        self._slots = {slot: sorted(words) for slot, words in slots.items() if len(words) > 1}

    def replacement(self, word: str, story: str, rng: random.Random) -> str | None:
        """Draw a word that fits between the neighbours of `word`. Return None if there is none, or `story` has it."""
        slot = re.search(rf"(?<!\w)(\w++) {re.escape(word)}( \w+|[.,!?])", story)
        candidates = self._slots.get((slot[1], slot[2]), []) if slot else []
        other = rng.choice(candidates) if candidates else None
        return other if other and not word_pattern(other).search(story) else None


@dataclass(frozen=True)
class Deriver:
    """Derives instructions from a story. The result depends only on it and these fields; see `DataOptions`."""

    seed: int = 0
    sentence_rate: float = 0.5
    draws: int = 1
    drills: int = 0
    swap_rate: float = 0.0
    extra_fields_rate: float = 0.0
    slots: WordSlots | None = None
    max_words: int = WORDS_PER_STORY

    def __call__(self, story: str) -> Iterator[Derived]:
        rng = random.Random(f"{self.seed} {story}")
        words, sentences = content_words(story), split_sentences(story)
        if not words:
            raise ValueError("the story has no content word to ask for")
        for _ in range(self.draws):
            fields, text = self._draw(story, words, rng)
            features = ["Dialogue"] if re.search(r'"[^"]+"|“[^”]+”', story) else []
            if rng.random() < self.extra_fields_rate:
                fields["summary"] = _summary(split_sentences(text), rng)
                features += rng.sample(_OTHER_FEATURES, rng.randint(0, 2))
            yield Derived(STORY_TASK, fields | {"features": ", ".join(features)}, text)
        for _ in range(self.drills):
            start = rng.randrange(len(sentences))
            excerpt = " ".join(sentences[start : start + rng.randint(2, 3)])
            excerpt_words = content_words(excerpt)
            if excerpt_words:
                yield Derived(DRILL_TASK, *self._draw(excerpt, excerpt_words, rng))

    def _draw(self, story: str, words: list[str], rng: random.Random) -> tuple[dict[str, str], str]:
        """Choose the words and the sentence to ask for. Return those fields, and the story with any words swapped."""
        count = rng.randint(WORDS_PER_STORY, self.max_words) if self.max_words > WORDS_PER_STORY else self.max_words
        chosen = rng.sample(words, min(count, len(words)))
        for index, word in enumerate(chosen):
            if self.slots and rng.random() < self.swap_rate and (other := self.slots.replacement(word, story, rng)):
                story = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", other, story)
                chosen[index] = other
        fields = {"words": ", ".join(chosen)}
        if rng.random() < self.sentence_rate:
            # Skip the first sentence, which would teach only to start with it, and any that cuts a quotation.
            whole = [text for text in split_sentences(story)[1:] if 4 <= len(text.split()) <= 25 and _is_whole(text)]
            if whole:
                fields["sentence"] = rng.choice(whole)
        return fields, story


def _is_whole(sentence: str) -> bool:
    balanced = sentence.count('"') % 2 == 0 and sentence.count("“") == sentence.count("”")
    return balanced and sentence == " ".join(sentence.split())


def _summary(sentences: list[str], rng: random.Random) -> str:
    """Return a rough summary, made of the story's opening and one later sentence."""
    opening = _OPENING.sub("", sentences[0])
    later = [sentence for sentence in sentences[2:] if '"' not in sentence]
    return " ".join([opening[:1].upper() + opening[1:], *rng.sample(later, min(1, len(later)))])
