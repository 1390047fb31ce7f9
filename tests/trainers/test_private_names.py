"""The private names of Transformers and TRL that the package overrides or calls. A new release may change them."""

import inspect

import pytest
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers import Trainer
from trl import DPOTrainer, SFTTrainer

from sprout_hf.training import (
    SFTArguments,
    SproutDPOTrainer,
    SproutGRPOTrainer,
    SproutKTOTrainer,
    SproutORPOTrainer,
    SproutSFTTrainer,
)

OVERRIDDEN = {
    SproutSFTTrainer: {"_prepare_dataset", "_send_telemetry"},
    SproutDPOTrainer: {"_prepare_dataset", "_precompute_ref_logps", "_send_telemetry"},
    SproutKTOTrainer: {"_prepare_dataset", "_precompute_ref_logps", "_send_telemetry"},
    SproutGRPOTrainer: {"_tokenize_prompts", "_get_train_sampler", "_save_checkpoint", "_send_telemetry"},
    SproutORPOTrainer: {"_send_telemetry"},
}


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("cls", OVERRIDDEN)
def test_these_are_all_the_private_overrides_and_the_libraries_still_call_them(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sprout_hf")]
    parent = next(base for base in cls.__mro__ if base.__module__.startswith("trl"))
    defined = {name for base in ours for name, value in vars(base).items() if inspect.isfunction(value)}
    assert {name for name in defined if name[0] == "_" and name[1] != "_" and hasattr(parent, name)} == OVERRIDDEN[cls]
    source = "".join(inspect.getsource(base) for base in parent.__mro__[:-1])
    for name in OVERRIDDEN[cls]:
        assert f"self.{name}" in source and parameters(getattr(cls, name)) == parameters(getattr(parent, name))


@pytest.mark.parametrize(
    ("cls", "name", "first"),
    [
        (Trainer, "_get_train_sampler", ["train_dataset"]),  # for runs of the first release
        (SFTTrainer, "_save_checkpoint", ["model", "trial"]),  # after an abandoned step
        (DPOTrainer, "_save_checkpoint", ["model", "trial"]),
        (Trainer, "_load_from_checkpoint", ["resume_from_checkpoint"]),  # where only the final save was missing
        (Trainer, "_prepare_inputs", ["inputs"]),
        (Trainer, "_load_rng_state", ["checkpoint"]),  # which would reseed an application
    ],
)
def test_the_private_methods_that_are_called(cls, name, first):
    assert parameters(getattr(cls, name))[1 : 1 + len(first)] == first


def test_where_a_process_keeps_its_device():
    args = SFTArguments(use_cpu=True)
    assert vars(args)["_setup_devices"] == args.device
    assert all(vars(cls()) is cls._shared_state for cls in (PartialState, GradientState))
    assert "self.__dict__ = self._shared_state" in inspect.getsource(AcceleratorState)
