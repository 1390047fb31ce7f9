"""Split text into words and measure it, also in scripts that are written without spaces."""

import re

import regex

_HAN = r"\u3400-\u9fff"
_SYLLABIC = r"\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # kana, Thai, Lao, Myanmar and Khmer
_UNSPACED = f"[{_HAN}{_SYLLABIC}]"
_LETTER = rf"[^\W{_HAN}{_SYLLABIC}]"  # unlike that of `re`, this module's \w has the vowel signs of Hindi and the like
_INSIDE_A_WORD = regex.compile(rf"(?<={_LETTER})(?={_LETTER})")
_LETTERS_IN_A_WORD = 6

# Where a script has no spaces, each character with its marks counts as a word.
WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|{_LETTER}+")
TOKEN = regex.compile(rf"{WORD.pattern}|\S")  # a word or a sign


def length_of(text: str) -> int:
    """Return about how many characters the text would have in English."""
    if text.isascii():
        return len(text)
    return len(text) + 3 * len(regex.findall(f"[{_HAN}]", text)) + len(regex.findall(f"[{_SYLLABIC}]", text))


def count_words(text: str) -> int:
    """Count the words between spaces, or estimate them where the script has none."""
    if regex.search(_UNSPACED, text):
        return max(1, length_of(text) // _LETTERS_IN_A_WORD)
    return len(text.split())


def find_words(part: str, text: str) -> list[tuple[int, int]]:
    """Return the start and the end of each place where `text` has `part` as whole words, in any letter case."""
    if not part.strip() or part.casefold() not in text.casefold():
        return []
    # A pattern for the whole job would take a millisecond to compile, for each value of each row.
    spans = (match.span(1) for match in re.finditer(f"(?=({re.escape(part)}))", text, re.IGNORECASE))
    return [span for span in spans if not any(_INSIDE_A_WORD.match(text, edge) for edge in span)]


def share_in(part: str, text: str) -> float:
    """Return the share of the words of `part` that `text` has too."""
    words, known = WORD.findall(part.casefold()), set(WORD.findall(text.casefold()))
    return sum(word in known for word in words) / len(words) if words else 0.0
