"""The story task's part of a report."""

from collections.abc import Sequence
from itertools import groupby

from sprout_hf.evaluation.report import Layout
from sprout_hf.storage import Json
from sprout_hf.stories.format import word_pattern

_ROWS = {
    "all_words": ("all words", "{:.0%}"),
    "share_of_words": ("share of words", "{:.0%}"),
    "sentence": ("exact sentence", "{:.0%}"),
    "ended": ("ended", "{:.1%}"),
    "reward": ("reward", "{:.2f}"),
    "length": ("length in words", "{:.0f}"),
    "repeated_4grams": ("repeated 4-grams", "{:.1%}"),
    "overuse": ("overuse", "{:.1f}"),
    "variety": ("variety", "{:.0%}"),
}


def highlight(story: str, words: Sequence[str], sentence: str) -> list[tuple[str, str]]:
    """The story in pieces, each with its class: a requested word, the requested sentence, or none."""
    kinds = [""] * len(story)
    if sentence and (start := story.find(sentence)) >= 0:
        kinds[start : start + len(sentence)] = ["sentence"] * len(sentence)
    for found in (found for word in words for found in word_pattern(word).finditer(story)):
        kinds[found.start() : found.end()] = ["word"] * len(found[0])
    runs = groupby(zip(kinds, story, strict=True), key=lambda pair: pair[0])
    return [(kind, "".join(char for _, char in run)) for kind, run in runs]


class _StoryLayout(Layout):
    def comparison(self, report: Json) -> list[list[str]]:
        (_, *names), *rows = super().comparison(report)
        return [["guided" if report["settings"].get("guide") else "unaided", *names], *rows]


LAYOUT = _StoryLayout(_ROWS, "stories/report.html.jinja", {"highlight": highlight})
