"""Turn stories into training rows, and score the stories that a model writes.

This reads story files, derives an instruction for each story that has none, and weights the tokens that it asks for.
"""

import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from sprout_hf.data.formats import TEXT, DatasetFormat, Purpose, as_content, check_exchange, message, read_prompt
from sprout_hf.data.records import Entry, Fields, Row, UnusableRecord, as_text
from sprout_hf.data.settings import DERIVING_OPTIONS, WORDS_PER_STORY, DataOptions
from sprout_hf.data.text_files import SEPARATOR, SEPARATOR_PATTERN, TextFile, read_documents
from sprout_hf.errors import SproutError
from sprout_hf.options import option

FIELDS = {"summary": "Summary", "words": "Words", "sentence": "Random sentence", "features": "Features"}
STORY_COLUMNS = ("story", *FIELDS, "random_sentence")
STORY_TASK = "Write a short story."
DRILL_TASK = "Write a few sentences."

# A story loses reward for going beyond these.
USUAL_LENGTH = (110, 300)  # in words
USUAL_OVERUSE = 3
USUAL_REPETITION = 0.02

# These are for deriving instructions.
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

_SENTENCE_START_TOKENS = 4  # how many tokens of a requested sentence get `Emphasis.sentence`

# These are for reading story files.
_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*(?=\n)", re.MULTILINE)
_KEYS = {label: key for key, label in FIELDS.items()} | {"Story": "story"}
_HEADER = re.compile(rf"^({'|'.join(_KEYS)}):(.*)\n?", re.MULTILINE)
_STORY_OPENING = re.compile(r"\W*(Once upon a time|One day)\b[^\t]*\Z")  # a tab suggests a labelled text


def format_instruction(fields: Mapping[str, str], task: str = STORY_TASK) -> str:
    return "\n".join([task, *(f"{label}: {fields[key]}" for key, label in FIELDS.items() if fields.get(key))])


def story_instruction(
    *, summary: str = "", words: str | Sequence[str] = "", sentence: str = "", features: str | Sequence[str] = ""
) -> str:
    """Return the user's message that asks Sprout for a story. White space inside a value is collapsed.

    Args:
        summary: What happens in the story.
        words: The words that it must use, as a list or separated by commas.
        sentence: A sentence that it must contain.
        features: Tags such as `Dialogue`, as a list or separated by commas.

    Example:
        >>> print(story_instruction(words=["cat", "river"]))
        Write a short story.
        Words: cat, river
    """
    values = {"summary": summary, "words": words, "sentence": sentence, "features": features}
    joined = {key: value if isinstance(value, str) else ", ".join(value) for key, value in values.items()}
    return format_instruction({key: " ".join(value.split()) for key, value in joined.items()})


def parse_instruction(instruction: str) -> dict[str, str]:
    """Return the story fields that an instruction holds. Any other text has none."""
    lines = dict(line.split(": ", 1) for line in instruction.splitlines() if ": " in line)
    return {key: lines[label].strip() for key, label in FIELDS.items() if label in lines}


def words_and_sentence(instruction: str) -> tuple[list[str], str]:
    """Return the words and the sentence that an instruction asks for."""
    fields = parse_instruction(instruction)
    return split_words(fields.get("words", "")), fields.get("sentence", "")


def asks_for_a_story(instruction: str) -> bool:
    """Return whether this is a story instruction. A `Summary:` or `Features:` line alone is too common to count."""
    return instruction.startswith(STORY_TASK) or bool(parse_instruction(instruction).keys() & {"words", "sentence"})


def mostly_ask_for_stories(instructions: Sequence[str]) -> bool:
    """Return whether at least half of the instructions ask for a story."""
    return 2 * sum(map(asks_for_a_story, instructions)) >= len(instructions)


def split_words(words: str) -> list[str]:
    return [word.strip() for word in words.split(",") if word.strip()]


@lru_cache(maxsize=1 << 14)
def word_pattern(word: str) -> re.Pattern[str]:
    """Return a pattern that matches `word` as a whole word, in any letter case."""
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)


def split_sentences(story: str) -> list[str]:
    return [sentence.rstrip() for sentence in _SENTENCE.findall(story)]


@dataclass(frozen=True)
class StoryScore:
    """How well a story follows its instruction. A field is None where the instruction did not ask for it."""

    all_words: bool | None
    share_of_words: float | None
    sentence: bool | None
    ended: bool
    length: int  # in words
    repeated_4grams: float  # the share of its 4-grams that it has used before
    overuse: int | None  # the count of its most repeated requested word

    @property
    def reward(self) -> float:
        """Give up to 2 for the words, 1 for the sentence and 1 for ending, less penalties for gaming those."""
        shortest, longest = USUAL_LENGTH
        gains = (self.share_of_words or 0) + bool(self.all_words) + bool(self.sentence) + self.ended
        overuse = 0.15 * max(0, (self.overuse or 0) - USUAL_OVERUSE)
        repetition = 10 * max(0, self.repeated_4grams - USUAL_REPETITION)
        odd_length = 2 * max(0, 1 - self.length / shortest, self.length / longest - 1)
        return gains - overuse - repetition - odd_length


def highlight(story: str, words: Sequence[str], sentence: str) -> list[tuple[str, str]]:
    """Split the story into (kind, text) pieces. The kind is "word" or "sentence" where that was requested, or ""."""
    kinds = [""] * len(story)
    if sentence and (start := story.find(sentence)) >= 0:
        kinds[start : start + len(sentence)] = ["sentence"] * len(sentence)
    for word in words:
        for match in word_pattern(word).finditer(story):
            kinds[match.start() : match.end()] = ["word"] * len(match[0])
    runs = groupby(zip(kinds, story, strict=True), key=lambda pair: pair[0])
    return [(kind, "".join(char for _, char in run)) for kind, run in runs]


def four_grams(story: str) -> list[tuple[str, ...]]:
    words = re.findall(r"\w+(?:['’]\w+)?", story.lower())
    return [tuple(words[start : start + 4]) for start in range(len(words) - 3)]


def score_story(story: str, words: Sequence[str] = (), sentence: str = "", ended: bool = True) -> StoryScore:
    counts = [len(word_pattern(word).findall(story)) for word in words]
    grams = four_grams(story)
    return StoryScore(
        all_words=all(counts) if counts else None,
        share_of_words=sum(map(bool, counts)) / len(counts) if counts else None,
        sentence=sentence in story if sentence else None,
        ended=ended,
        length=len(story.split()),
        repeated_4grams=1 - len(set(grams)) / len(grams) if grams else 0.0,
        overuse=max(counts, default=None),
    )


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
            if excerpt_words := content_words(excerpt):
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


@dataclass(frozen=True)
class Emphasis:
    """A `TokenWeigher` for the words and the sentence that an instruction asks for. All other tokens weigh 1."""

    word: float = 1.0  # a requested word's first occurrence
    repeat: float = 1.0  # its later occurrences
    sentence: float = 1.0  # the first tokens of the requested sentence
    copy: float = 1.0  # the rest of it

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (weight := getattr(self, field.name)) < math.inf:
                raise SproutError(f"--{field.name}_weight must be above 0, not {weight}")

    def __call__(self, instruction: str, pieces: list[str]) -> np.ndarray:
        (words, sentence), weights = words_and_sentence(instruction), np.ones(len(pieces), np.float32)
        answer, lengths = "".join(pieces), np.array([len(piece) for piece in pieces])
        starts, following = lengths.cumsum() - lengths, np.where(lengths, lengths.cumsum(), len(answer) + 1)
        ends = np.minimum.accumulate(following[::-1])[::-1]  # a piece of a character ends where the character does

        def tokens_of(start: int, end: int) -> slice:
            start -= answer[start - 1 : start] == " "  # that space may be a token of its own, which begins the word
            return slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end, "left"))

        for word in words:
            for count, match in enumerate(word_pattern(word).finditer(answer)):
                span = tokens_of(*match.span())
                if count:
                    weights[span.start] = self.repeat  # once begun, the word should still be spelt right
                else:
                    weights[span] = self.word
        if sentence and (start := answer.find(sentence)) >= 0:
            opening, rest = np.split(weights[tokens_of(start, start + len(sentence))], [_SENTENCE_START_TOKENS])
            np.maximum(opening, self.sentence, out=opening)
            rest *= self.copy
        return weights


@dataclass
class WeightOptions:
    """The flags that set the weights of `Emphasis`."""

    word_weight: float = option(1.0, "The loss weight of a requested word's first occurrence.")
    repeat_weight: float = option(1.0, "The loss weight of its later occurrences.")
    sentence_weight: float = option(1.0, "The loss weight of the requested sentence's first tokens.")
    copy_weight: float = option(1.0, "The loss weight of the rest of that sentence.")

    @property
    def token_weigher(self) -> Emphasis | None:
        emphasis = Emphasis(self.word_weight, self.repeat_weight, self.sentence_weight, self.copy_weight)
        return emphasis if emphasis != Emphasis() else None


class _WholeFile(dict):
    """The record of a file with no separator and no headers, which may hold anything."""


def read_stories(file: TextFile) -> Iterator[Entry]:
    """Stream a text file of plain stories, or in TinyStoriesInstruct's layout, with `<|endoftext|>` between them."""
    start = file.peek()
    pieces = [piece for piece in start.split(SEPARATOR) if piece.strip()]
    labels = [{label for label, _ in _HEADER.findall(piece)} for piece in pieces]
    has_headers = 3 * sum("Story" in headers and len(headers) > 1 for headers in labels) >= max(len(pieces), 1)
    # Under the original's rules only a line of its own separates records, and the token elsewhere is malformed.
    by_line = has_headers and 2 * len(_SEPARATOR_LINE.findall(start)) >= start.count(SEPARATOR)
    record = dict if SEPARATOR in start else _WholeFile
    for line, text in read_documents(file, _SEPARATOR_LINE if by_line else SEPARATOR_PATTERN):
        yield line, parse_instruct_record(text) if has_headers else record(story=text)


def parse_instruct_record(text: str) -> Row | UnusableRecord:
    """Parse a TinyStoriesInstruct record.

    Headers may stand in any order, before `Story:` or after the story, which may start on the `Story:` line.
    """
    before, *parts = _HEADER.split(text)
    row: Row = {}
    story = ""
    for label, value, following in zip(parts[0::3], parts[1::3], parts[2::3], strict=True):
        if _KEYS[label] in row:
            return UnusableRecord(f"{label}: appears twice")
        row[_KEYS[label]] = value.strip()
        if label == "Story":
            story = f"{value}\n"
        if "story" in row:
            story += following
        else:
            before += following
    if "story" not in row or not story.strip():
        return UnusableRecord("no story")
    if before.strip():
        return UnusableRecord("text before Story:")
    if not any(row.get(key) for key in FIELDS):
        return UnusableRecord("no Summary, Words, Random sentence or Features")
    return row | {"story": story.strip()}


def _read_fields(record: Fields) -> dict[str, str]:
    def text(value: object) -> str:
        is_list_of_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return ", ".join(value) if is_list_of_words else as_text(value)  # type: ignore[arg-type]

    return {key: text(record.take(key)).strip() if key in record.left else "" for key in FIELDS}


def _read_story(record: Fields) -> Row:
    if not (story := as_content(record.take("story"))).strip():
        raise UnusableRecord("the story is empty")
    return {"text": story, **_read_fields(record)}


def _read_request(record: Fields) -> Row:
    prompt = read_prompt(record) or [message("user", format_instruction(_read_fields(record)))]
    return {"prompt": check_exchange(prompt)}


STORIES = DatasetFormat("stories", "text", 1, ("story",), _read_story)
STORY_FORMATS = (
    STORIES,
    *(DatasetFormat("story fields", "prompt", rank, (key,), _read_request) for rank, key in enumerate(FIELDS, 30)),
)


def source_story(row: Row) -> Row:
    """Return the story that a row was made from, as a text row. Any other row is returned as it is."""
    is_instructed = "completion" in row and row["prompt"][-1]["content"].startswith(STORY_TASK)
    return {"text": row["completion"][-1]["content"]} if is_instructed else row


def derives_instructions(options: DataOptions, is_story: bool, purpose: Purpose) -> bool:
    if options.derive_instructions is None:
        return is_story or purpose == "prompts"
    return options.derive_instructions


class Instructions:
    """Turns a text row into prompts and completions, from its own fields or from derived ones.

    `texts` are training texts, from which the words to swap in are learned.
    """

    def __init__(self, options: DataOptions, purpose: Purpose, seed: int, texts: Iterable[str]) -> None:
        self.options, self.purpose = options, purpose
        plain = Deriver(seed, options.sentence_rate, extra_fields_rate=options.extra_fields_rate)
        for_training = {name: getattr(options, name) for name in ("draws", "drills", "swap_rate", "max_words")}
        slots = WordSlots(texts) if options.swap_rate else None
        self._derivers = {"validation": plain, "train": replace(plain, slots=slots, **for_training)}

    def __call__(self, row: Row, split: str) -> list[Row]:
        if any(row.get(key) for key in FIELDS):
            return [_instructed(STORY_TASK, row, row["text"])]
        is_story = FIELDS.keys() <= row.keys()  # it has the fields, though empty; a text column does not
        if not derives_instructions(self.options, is_story, self.purpose):
            return [{"text": row["text"]}]
        try:
            return [_instructed(draw.task, draw.fields, draw.story) for draw in self._derivers[split](row["text"])]
        except ValueError as error:
            raise UnusableRecord(str(error)) from error


def _instructed(task: str, fields: Row, story: str) -> Row:
    fields = {key: fields.get(key, "") for key in FIELDS}
    prompt = [message("user", format_instruction(fields, task))]
    return {"prompt": prompt, "completion": [message("assistant", story)], **fields}


def text_use_is_given(options: DataOptions, formats: Mapping[str, DatasetFormat], purpose: Purpose) -> bool:
    """Return whether the user has said what the text files are for. Refuse options that apply to none of them."""
    given = [name for name in DERIVING_OPTIONS if getattr(options, name) != getattr(DataOptions, name)]
    derives = any(derives_instructions(options, file_format is STORIES, purpose) for file_format in formats.values())
    if given and (purpose == "text" or not derives):
        raise SproutError(
            f"--{given[0]} is for instructions that are derived from stories, and this derives none; leave it out"
        )
    if purpose == "prompts" and formats and not derives:
        raise SproutError(f"{next(iter(formats))} has no prompts under --derive_instructions false")
    return options.derive_instructions is not None or bool(given) or purpose == "text"


def require_stories(formats: Mapping[str, DatasetFormat], samples: Mapping[str, list[Row]], purpose: Purpose) -> None:
    """Refuse text that would be taken for stories without evidence. Both mappings are keyed by file name.

    A column named `story`, the original's headers and its separator are evidence enough.
    """
    unproven = [
        name
        for name, dataset_format in formats.items()
        if (dataset_format is TEXT and purpose == "prompts")
        or all(isinstance(record, _WholeFile) for record in samples[name])
    ]
    if any(dataset_format is STORIES and name not in unproven for name, dataset_format in formats.items()):
        return
    texts = [as_text(record.get("text") or record.get("story")) for name in unproven for record in samples[name]]
    if 3 * sum(bool(_STORY_OPENING.match(text)) for text in texts) < len(texts):
        alternative = (
            "--columns prompt=text if it holds prompts"
            if formats[unproven[0]] is TEXT
            else "--derive_instructions false for plain text"
        )
        raise SproutError(
            f"{unproven[0]} does not look like stories; pass --derive_instructions true for stories, or {alternative}. "
            "Labelled text belongs in a table, read with --columns prompt=A,completion=B"
        )
