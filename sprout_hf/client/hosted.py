"""Tinker's settings that only its hosted service has a use for."""

import logging
from functools import cache

from sprout_hf.errors import SproutError

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = {
    "ttl_seconds": "saved weights stay until you delete them",
}


def note_unused(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None:
            _note(name)


def refuse(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None and value != 0:
            raise SproutError(f"{name} is not supported")


def require_adam(optimizer: object) -> None:
    """Of a config or a step's parameters. Tinker's other optimizers name their `type`."""
    if (kind := getattr(optimizer, "type", "adamw")) != "adamw":
        raise SproutError(f"the optimizer {kind} is not supported; use AdamParams")


@cache
def _note(name: str) -> None:
    logger.warning("Note: %s has no effect: %s.", name, _WITHOUT_EFFECT[name])
