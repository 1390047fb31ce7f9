"""A conditional random field that finds values in a text, from the words around them."""

import re
import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import pycrfsuite

Tag = TypeVar("Tag", bound=Hashable)

_SETTINGS = {"c1": 0.02, "c2": 0.02, "max_iterations": 60}
# An iteration takes time in proportion to the tokens, and to the square of the number of tags plus a fixed cost.
# Texts are added until this much work is reached, which takes about ten seconds.
_MOST_WORK, _WORK_FOR_FEATURES = 200_000_000, 1000
_OUTSIDE = "O"


class Span(NamedTuple, Generic[Tag]):
    """The tokens from `start` up to `end` have this `tag`."""

    start: int
    end: int
    tag: Tag


class Text(NamedTuple):
    tokens: list[str]
    label: str = ""  # what is known of the whole text, such as the tool that it asks for


def find_spans(training: Sequence[tuple[Text, list[Span[Tag]]]], asked: Sequence[Text]) -> list[list[Span[Tag]]]:
    """Fit a CRF to the spans of the `training` texts, and return the spans that it finds in each that is `asked`."""
    tags = list(dict.fromkeys(span.tag for _, spans in training for span in spans))
    if not tags:
        return [[] for _ in asked]
    numbers = {tag: number for number, tag in enumerate(tags)}
    trainer, work = pycrfsuite.Trainer(params=_SETTINGS, verbose=False), 0
    for text, spans in training:
        marks = [_OUTSIDE] * len(text.tokens)
        for start, end, tag in spans:
            marks[start:end] = [f"B{numbers[tag]}", *[f"I{numbers[tag]}"] * (end - start - 1)]
        trainer.append(_features(text), marks)
        work += len(marks) * ((2 * len(tags)) ** 2 + _WORK_FOR_FEATURES)
        if work > _MOST_WORK:
            break
    with tempfile.TemporaryDirectory(prefix="sprout-") as folder:
        model = str(Path(folder, "model"))
        trainer.train(model)
        tagger = pycrfsuite.Tagger()
        with tagger.open(model):
            return [_spans(tagger.tag(_features(text)), tags) for text in asked]


def _spans(marks: list[str], tags: list[Tag]) -> list[Span[Tag]]:
    """Read BIO marks, in which B begins a span and I goes on with it."""
    spans: list[Span[Tag]] = []
    for index, mark in enumerate(marks):
        if mark == _OUTSIDE:
            continue
        if mark.startswith("I") and index and marks[index - 1][1:] == mark[1:]:
            spans[-1] = spans[-1]._replace(end=index + 1)
        else:
            spans.append(Span(index, index + 1, tags[int(mark[1:])]))
    return spans


def _features(text: Text) -> list[list[str]]:
    """Describe each token by the words within two places, the shapes within one, its two ends and the text's label."""
    tokens = ["<start>"] * 2 + [ascii(token.strip())[1:-1] if "\0" in token else token.strip() for token in text.tokens]
    tokens += ["<end>"] * 2
    words, shapes = [token.lower() for token in tokens], list(map(_shape, tokens))
    features = []
    for index in range(2, len(tokens) - 2):
        own = [f"label={text.label}", f"start={words[index][:3]}", f"end={words[index][-3:]}"]
        own += [f"word{step}={words[index + step]}" for step in range(-2, 3)]
        own += [f"shape{step}={shapes[index + step]}" for step in range(-1, 2)]
        features.append(own)
    return features


def _shape(token: str) -> str:
    """Return a token's pattern of capitals, small letters and digits, such as Xx for a name."""
    classes = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in token)
    return re.sub(r"(.)\1+", r"\1", classes)
