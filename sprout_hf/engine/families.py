"""The model families and library versions that are tested, and what the engine and the export can do for each."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

# The engine imitates these libraries' code, so under a later minor version it could give other results than theirs.
NEWEST_TESTED = {"trl": (1, 20), "transformers": (5, 27), "peft": (0, 22)}


@dataclass(frozen=True)
class Family:
    """One `model_type`. A model of any other type is treated like a family with none of these abilities.

    Attributes:
        unpadded: Its tokens meet only in softmax attention, so rows can lie end to end and share a prefix.
        class_prefix: The start of its class names, as in `Qwen2MLP`, if `Layers` can compute its layers.
        gguf: llama.cpp's name for the architecture, if the export writes it.
        overflows_float16: Its activations reach the end of the range of float16.
    """

    name: str
    unpadded: bool = False
    class_prefix: str | None = None
    gguf: str | None = None
    overflows_float16: bool = False


FAMILIES = {
    "sprout": Family("Sprout", True, "Sprout", "llama"),
    "llama": Family("Llama, SmolLM2", True, "Llama", "llama"),
    "mistral": Family("Mistral", True, "Mistral", "llama"),
    "qwen2": Family("Qwen 2", True, "Qwen2", "qwen2"),
    "qwen3": Family("Qwen 3", True, "Qwen3", "qwen3"),
    "qwen3_5_text": Family("Qwen 3.5"),
    "gemma3_text": Family("Gemma 3, FunctionGemma", True, "Gemma3", "gemma3", overflows_float16=True),
    "smollm3": Family("SmolLM3", True, "SmolLM3", "smollm3"),
    "lfm2": Family("LFM2", gguf="lfm2"),
    "granite": Family("Granite 3", True, gguf="granite"),
    "granitemoehybrid": Family("Granite 4", gguf="granite", overflows_float16=True),
    "olmo2": Family("OLMo 2", True),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type) or Family(model_type)


@cache
def installed_version(library: str) -> tuple[int, ...]:
    return tuple(map(int, version(library).split(".")[:2]))


def untested_library() -> str | None:
    """Name an installed library that is newer than the tested one, if there is any."""
    for library, (major, minor) in NEWEST_TESTED.items():
        if installed_version(library) > (major, minor):
            return f"{library} {version(library)} (it is tested up to {major}.{minor})"
    return None
