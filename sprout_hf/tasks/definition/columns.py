"""Decide which columns of a file a trained model reads. Prediction, evaluation and review share this rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from sprout_hf.data.columns import columns_option, only_inputs, parse_columns, spelt_as_trained
from sprout_hf.errors import SproutError


@dataclass(frozen=True)
class ChosenColumns:
    option: str | None  # as `--columns` has them; None leaves it to the names in the file
    as_in_training: bool = False


def choose_columns(
    given: str | None,
    trained: Mapping[str, str],
    fits: Callable[[str], bool],
    answers: Literal["needed", "optional", "ignored"],
) -> ChosenColumns:
    """Choose the columns that the user has `given`, or else those of training if the file has them.

    Args:
        given: The value of `--columns`. Where it names the columns of training, it gets their spelling and order.
        trained: The columns of training, by their role.
        fits: Returns whether the file can be read with a value of `--columns`.
        answers: Whether the columns of the answer must be read, may be missing, or are never read.
    """
    given = spelt_as_trained(given, trained)
    if answers == "ignored":
        given = only_inputs(parse_columns(given))
    if given:
        return ChosenColumns(given)

    whole, inputs = columns_option(trained), only_inputs(trained)
    candidates: dict[str, list[str | None]] = {"needed": [whole], "optional": [whole, inputs], "ignored": [inputs]}
    for candidate in candidates[answers]:
        if candidate and fits(candidate):
            return ChosenColumns(candidate, as_in_training=True)
    return ChosenColumns(None)


def can_open(open_file: Callable[[str], object], columns: str) -> bool:
    """Return whether `open_file` accepts the `columns`."""
    try:
        open_file(columns)
    except SproutError:
        return False
    return True
