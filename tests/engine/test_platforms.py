"""GPUs, Macs and Windows, as far as a CPU can stand in for them. `tests/gpu` has what needs the real thing."""

import io
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_training,
    python,
    sprout,
    tiny_model,
    trained,
    trainer_for,
    uneven_pairs,
    weights,
)
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from sprout_hf import SproutForCausalLM, SproutModel
from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.client.futures import queue_for
from sprout_hf.data.tokenization import TokenSequence
from sprout_hf.engine import attention, forward, kv_cache, patch
from sprout_hf.engine.linear import Head
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling, sample
from sprout_hf.loading.models import DeviceOptions, best_device, load_model, load_on_device
from sprout_hf.model.modeling_sprout import SproutRMSNorm
from sprout_hf.runs.callbacks import describe_device
from sprout_hf.training import SFTArguments

LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"vocab_size": 128_256, "max_position_embeddings": 131_072, "intermediate_size": 8192}


@pytest.fixture
def flash(monkeypatch):
    """A stand-in for the variable-length kernel, as strict as it. It lists the types that it was called with."""
    calls = []

    def varlen_attn(q, k, v, bounds, key_bounds, longest, longest_key, window_size, **options):
        assert q.dtype == k.dtype == v.dtype != torch.float32 and q.ndim == 3 and window_size == (-1, 0)
        assert bounds.dtype == torch.int32 and bounds[-1] == len(q) and bounds.diff().max() == longest
        calls.append(q.dtype)
        rows = ([own[a:b].transpose(0, 1) for own in (q, k, v)] for a, b in pairwise(bounds.tolist()))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*own, is_causal=True, **options).transpose(0, 1) for own in rows])

    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "has_flash", lambda device: True)
    monkeypatch.setattr(forward, "shares_prefixes", lambda model: False)
    return calls


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def test_a_model_for_mps_is_converted_on_the_cpu(tiny, mac, monkeypatch):
    moves = []
    monkeypatch.setattr(SproutForCausalLM, "to", lambda model, device: moves.append((model.device.type, device)))
    load_model(tiny, device="mps")
    assert moves == [("cpu", "mps")]


def test_on_a_mac_small_models_stay_on_the_cpu_and_clients_share_a_thread(mac):
    assert (best_device(tiny_model().config), best_device(LlamaConfig(**LLAMA_1B))) == ("cpu", "mps")
    assert queue_for("mps") is queue_for("mps") and queue_for("cpu") is not queue_for("cpu")


def test_of_two_gpus_one_process_uses_one_and_says_how_to_use_both(tiny, monkeypatch, capsys):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    sprout("orpo", model_name_or_path=tiny, max_steps=1, output_dir="out")
    assert "accelerate launch --multi_gpu recipes/orpo.py" in capsys.readouterr().err
    assert SFTArguments().train_batch_size == 16


@pytest.mark.parametrize(
    ("built_in", "capability", "expected"),
    [(True, (8, 0), True), (True, (12, 0), True), (False, (8, 6), False), (True, (7, 5), False)],
)
def test_flash_needs_both_the_build_and_the_gpu(monkeypatch, built_in, capability, expected):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: built_in)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert attention.has_flash(torch.device("cuda")) == expected and not attention.has_flash(torch.device("cpu"))


def test_without_flash_a_gpu_gets_a_key_head_for_each_query_head(monkeypatch):
    seen = []

    def attend(q, k, v, enable_gqa, **options):
        seen.append((k.shape[1], v.shape[1], enable_gqa))
        return q

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    query, key = (torch.empty(1, heads, 5, 8, device="meta") for heads in (4, 2))
    attention.PackedAttention([5], query.device)(0, query, key, key, 1.0)
    assert seen == [(4, 4, False)]


@pytest.mark.parametrize("quantized", [{}, {"use_peft": True, "load_in_8bit": True}])
def test_check_tests_the_kernel_that_training_uses(tiny, flash, monkeypatch, capsys, quantized):
    flags = {"model_name_or_path": tiny, "bf16": True, "use_cpu": True, "per_device_train_batch_size": 2, **quantized}
    sprout("check", **flags)
    assert set(flash) == {torch.bfloat16}
    monkeypatch.setattr(attention, "varlen_attn", lambda q, k, v, *bounds, **options: v)
    with pytest.raises(SystemExit):
        sprout("check", **flags)
    assert "FAILED  packed examples" in capsys.readouterr().out


def test_float32_states_under_autocast_reach_the_kernel(flash):
    states = torch.randn(1, 2, 7, 8)  # as bitsandbytes returns them
    expected = attention.PackedAttention([3, 4], states.device)(0, states, states, states, 0.3)
    with torch.autocast("cpu", torch.float16):
        found = attention.PackedAttention([3, 4], states.device)(0, states, states, states, 0.3)
    assert flash == [torch.float16]
    torch.testing.assert_close(found.float(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("flags", [{"use_peft": True, "load_in_4bit": True}, {"dtype": "bfloat16"}])
def test_trained_weights_stay_in_float32_so_that_small_steps_move_them(tiny, flags):
    flags |= {"model_name_or_path": tiny, "bf16": True, "use_cpu": True, "per_device_train_batch_size": 2}
    sprout("dpo", output_dir="out", max_steps=4, save_steps=1, save_total_limit=9, eval_strategy="no", **flags)
    first, last = weights("out/checkpoint-2"), weights("out")
    moved = torch.cat([(first[name] != last[name]).flatten() for name in last if "proj" in name])
    assert moved.float().mean() > 0.99


def test_the_norm_does_not_overflow_under_fp16():
    states = torch.randn(3, 32) * 500
    with torch.autocast("cpu", torch.float16):
        found = SproutRMSNorm(tiny_model().config)(states)
    torch.testing.assert_close(found.float(), torch.nn.functional.rms_norm(states, [32]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["sft", "dpo", "orpo"])
def test_trls_head_gives_what_ours_does(tiny, monkeypatch, method):
    def train():
        return trained(trainer_for(method, tiny, uneven_pairs(), max_steps=2, micro_batch_tokens=200)[0])

    ours = train()
    monkeypatch.setattr(patch, "trl_has_kernel", lambda device: True)
    monkeypatch.delattr(Head, "__call__")
    assert_same_training(train(), ours)


def test_the_cache_grows_as_it_is_used_and_answers_are_bounded(monkeypatch):
    with torch.device("meta"):
        decoder = kv_cache.BatchDecoder(LlamaForCausalLM(LlamaConfig(**LLAMA_1B)), 131_072)
    monkeypatch.setattr(decoder, "_prefill", lambda prompts, rows, start=0: torch.zeros(len(prompts), 1))
    decoder.start([[1] * 100])
    assert decoder.keys.nbytes + decoder.values.nbytes < 20e6  # the whole context takes 8.6 GB

    model = tiny_model(max_position_embeddings=100_000, num_hidden_layers=1)
    (answer,) = sample(model, [[1, 2]], [0], Sampling(), ())
    assert len(answer.tokens) == DEFAULT_NEW_TOKENS
    (expected,) = forward.score(model, [TokenSequence.from_tokens([1, 2, *answer.tokens], np.arange(1026) > 1)])
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_gpus_micro_batch_leaves_room_for_the_weights_and_the_optimizer(monkeypatch):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_1B))
    monkeypatch.setattr(LlamaForCausalLM, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=40 << 30))
    whole = forward.micro_batch_tokens(model, training=True)
    assert 2 * whole < forward.micro_batch_tokens(model.requires_grad_(False), training=True)


def test_off_the_fast_path_long_and_short_rows_are_not_padded_together():
    sizes = [500, 10, 12, 480, 11, 9]
    groups = forward.similar_groups(sizes, 1000)
    assert sorted(map(sorted, groups)) == [[0, 3], [1, 2, 4, 5]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_is_the_merged_models_rounded(adapter, dtype):
    exact, narrow = (load_on_device(adapter, DeviceOptions("cpu", own))[0] for own in ("float32", dtype))
    for found, expected in zip(narrow.parameters(), exact.parameters(), strict=True):
        assert torch.equal(found, expected.to(getattr(torch, dtype)))


COMMANDS = {
    "generate": lambda model: ([model], {}),
    "evaluate": lambda model: ([model], {"num_prompts": 2}),
    "pairs": lambda model: ([model], {"prompts": SAMPLE_STORIES, "out": "pairs"}),
    "predict": lambda model: ([model, SAMPLE_PAIRS], {"out": "out.csv"}),
    "sft": lambda model: ([], {"model_name_or_path": model}),
    "check": lambda model: ([], {"model_name_or_path": model}),
}


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("generate", "max_new_tokens"),
        ("evaluate", "batch_size"),
        ("pairs", "batch_size"),
        ("predict", "batch_size"),
        ("sft", "micro_batch_tokens"),
        ("check", "micro_batch_tokens"),
    ],
)
def test_device_and_dtype_are_taken_and_running_out_of_memory_names_a_flag(tiny, refused, monkeypatch, name, flag):
    def exhaust(model, *args, **kwargs):
        assert model.dtype == (torch.float32 if name in ("sft", "check") else torch.bfloat16)  # master weights
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(SproutModel, "forward", exhaust)
    monkeypatch.setattr(forward, "scored_states", exhaust)
    words, flags = COMMANDS[name](tiny)
    assert f"out of memory; lower --{flag}" in refused(name, *words, device="cpu", dtype="bfloat16", **flags)


def test_redirected_output_takes_any_character(tiny, monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))  # as on Windows
    sprout("generate", tiny, plain=True, prompt="猫", max_new_tokens=1)
    assert written.getvalue().decode().startswith("猫")


@pytest.mark.long
def test_trls_code_for_vllm_still_gets_bitsandbytes():
    code = """import sprout_hf.training
from trl.generation import vllm_generation as stock
print(stock.is_bitsandbytes_available(), stock.bnb.nn.Params4bit.__name__)"""
    assert python(code).endswith("True Params4bit\n")


@pytest.mark.long
def test_lora_without_quantization_does_not_import_bitsandbytes(tiny):
    """On some CPUs that import asks the Hub for a kernel."""
    code = f"""import sys
from sprout_hf.cli import main
main(["sft", "--model_name_or_path", {str(tiny)!r}, "--use_peft", "--max_steps", "1", "--output_dir", "out"])
main(["dpo", "--model_name_or_path", "out", "--use_peft", "--max_steps", "1"])
main(["generate", "out", "--max_new_tokens", "1"])
print("bitsandbytes" in sys.modules)"""
    assert python(code).endswith("False\n")


@pytest.mark.parametrize("native", [False, True])
def test_a_run_says_when_its_cpu_only_emulates_bfloat16(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "amx_bf16": native})
    assert ("emulates" in describe_device(SFTArguments(use_cpu=True, bf16=True))) != native
    assert "emulates" not in describe_device(SFTArguments(use_cpu=True))
