"""The private names of Transformers and TRL that the package overrides or calls. A new release may change them."""

import inspect
import re

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from datasets import Dataset
from helpers import assert_same_training, trained, trainer_for, uneven_pairs
from transformers import Trainer
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer

from sprout_hf.engine import families
from sprout_hf.engine.linear import Head
from sprout_hf.trainers.orpo import ORPOTrainer
from sprout_hf.training import (
    SFTArguments,
    SproutDPOTrainer,
    SproutGRPOTrainer,
    SproutKTOTrainer,
    SproutORPOTrainer,
    SproutSFTTrainer,
)

BY_ALL = {"_get_grad_norm", "_load_rng_state", "_send_telemetry"}
OVERRIDDEN = {
    SproutSFTTrainer: {"_prepare_dataset"},
    SproutDPOTrainer: {"_prepare_dataset", "_precompute_ref_logps"},
    SproutKTOTrainer: {"_prepare_dataset", "_precompute_ref_logps"},
    SproutGRPOTrainer: {"_tokenize_prompts", "_get_train_sampler", "_save_checkpoint"},
    SproutORPOTrainer: set(),
}


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("cls", OVERRIDDEN)
def test_these_are_all_the_private_overrides_and_the_libraries_still_call_them(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sprout_hf")]
    parent = next(base for base in cls.__mro__ if base.__module__.startswith("trl"))
    defined = {name for base in ours for name, value in vars(base).items() if inspect.isfunction(value)}
    assert {name for name in defined if name[0] == "_" and name[1] != "_" and hasattr(parent, name)} == OVERRIDDEN[
        cls
    ] | BY_ALL
    source = "".join(inspect.getsource(base) for base in parent.__mro__[:-1])
    for name in OVERRIDDEN[cls] | BY_ALL:
        assert f"self.{name}" in source and parameters(getattr(cls, name)) == parameters(getattr(parent, name))


@pytest.mark.parametrize(
    ("cls", "name", "first"),
    [
        (GRPOTrainer, "_compute_loss", ["model", "inputs"]),
        (DPOTrainer, "_compute_loss", ["model", "inputs", "return_outputs"]),
        (SFTTrainer, "_save_checkpoint", ["model", "trial"]),  # after an abandoned step
        (DPOTrainer, "_save_checkpoint", ["model", "trial"]),
        (Trainer, "_load_from_checkpoint", ["resume_from_checkpoint"]),  # where only the final save was missing
        (Trainer, "_prepare_inputs", ["inputs"]),
        (Trainer, "_prepare_context_parallel_inputs", ["model", "inputs"]),
        (Trainer, "_get_learning_rate", []),
    ],
)
def test_the_private_methods_that_are_called(cls, name, first):
    assert parameters(getattr(cls, name))[1 : 1 + len(first)] == first


def test_where_a_process_keeps_its_device():
    args = SFTArguments(use_cpu=True)
    assert vars(args)["_setup_devices"] == args.device
    assert all(vars(cls()) is cls._shared_state for cls in (PartialState, GradientState))
    assert "self.__dict__ = self._shared_state" in inspect.getsource(AcceleratorState)


@pytest.mark.parametrize(
    ("cls", "attributes"),
    [
        (SFTTrainer, ["_metrics", "_is_vlm", "maybe_activation_offload_context"]),
        (DPOTrainer, ["_metrics", "maybe_activation_offload_context"]),
        (KTOTrainer, ["_metrics", "maybe_activation_offload_context"]),
        (ORPOTrainer, ["_stored_metrics"]),
        (GRPOTrainer, ["_metrics", "_is_vlm", "_logs", "_step", "_buffered_inputs", "_tokenizer"]),
        (Dataset, ["_fingerprint"]),
    ],
)
def test_the_private_attributes_that_are_read(cls, attributes):
    source = inspect.getsource(cls.__init__)
    assert [name for name in attributes if not re.search(rf"self\.{name}(: [^=]+)? = ", source)] == []


def test_the_attention_operator_that_the_sampler_calls():
    query, keys, values = torch.randn(3, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(2, 1, 5, 5).index_fill(-1, torch.tensor([4]), -1e9)
    output, log_denominator = torch._scaled_dot_product_flash_attention_for_cpu(
        query, keys, values, attn_mask=mask, scale=0.3
    )
    scores = query @ keys.mT * 0.3 + mask
    torch.testing.assert_close(output, scores.softmax(-1) @ values)
    torch.testing.assert_close(log_denominator, scores.logsumexp(-1))


@pytest.mark.parametrize("change", ["a newer version", "a name that moved"])
def test_an_untested_library_trains_with_trls_own_code_and_says_so(tiny, monkeypatch, caplog, change):
    expected = trained(trainer_for("dpo", tiny, uneven_pairs(), max_steps=2, precompute_ref_log_probs=False)[0])
    if change == "a newer version":
        monkeypatch.setitem(families.NEWEST_TESTED, "trl", (1, 0))
    else:
        monkeypatch.delattr(DPOTrainer, "_precompute_ref_logps")
    monkeypatch.delattr(Head, "__call__")
    trainer, _ = trainer_for("dpo", tiny, uneven_pairs(), max_steps=2, precompute_ref_log_probs=False)
    assert_same_training(trained(trainer), expected, but=("rewards/accuracies",))
    assert caplog.text.count("TRL's own code runs") == 1
    assert ("tested up to 1.0" if "version" in change else "without _precompute_ref_logps") in caplog.text
