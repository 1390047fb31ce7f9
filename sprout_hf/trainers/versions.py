"""Decide whether the installed TRL, Transformers and PEFT are ones that the fast path can trust."""

from importlib.metadata import version

from transformers import Trainer

# The fast path imitates these libraries' code, so a later minor version could make it compute another loss than theirs.
NEWEST_TESTED = {"trl": (1, 20), "transformers": (5, 27), "peft": (0, 22)}

# The private methods that the package's trainers override.
_OVERRIDDEN = ("_prepare_dataset", "_precompute_ref_logps", "_tokenize_prompts", "_get_train_sampler")


def library_fallback_reason(trainer: Trainer) -> str | None:
    for library, (major, minor) in NEWEST_TESTED.items():
        if tuple(map(int, version(library).split(".")[:2])) > (major, minor):
            return f"{library} {version(library)} (it is tested up to {major}.{minor})"
    for name in _OVERRIDDEN:
        owners = [cls.__module__ for cls in type(trainer).__mro__ if name in vars(cls)]
        if owners and owners[-1].startswith("sprout_hf."):
            return f"a TRL without {name}"
    return None
