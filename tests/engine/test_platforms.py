"""GPUs, Macs and Windows, as far as a CPU can stand in for them. `tests/gpu` has what needs the real thing."""

import io
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from families import save_family
from helpers import (
    assert_same_training,
    chat_rows,
    losses,
    python,
    same_weights,
    sprout,
    tiny_model,
    trained,
    trainer_for,
    uneven_pairs,
    uneven_rows,
    weights,
)
from peft import LoraConfig, get_peft_model_state_dict
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from sprout_hf import SproutForCausalLM, SproutModel
from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_STORIES
from sprout_hf.engine import forward, kv_cache
from sprout_hf.engine.linear import Head
from sprout_hf.engine.sampler import DEFAULT_NEW_TOKENS, Sampling, sample
from sprout_hf.loading import devices
from sprout_hf.loading.devices import best_device
from sprout_hf.loading.models import DeviceOptions, load_model, load_on_device
from sprout_hf.model.modeling_sprout import SproutRMSNorm
from sprout_hf.runs.console import describe_device
from sprout_hf.storage import read_json
from sprout_hf.tinker.client.futures import queue_for
from sprout_hf.tokenization.sequences import TokenSequence
from sprout_hf.trainers import configs, patching
from sprout_hf.training import DataArguments, ModelArguments, SFTArguments, load_policy
from sprout_hf.training.assembly import build_trainer
from sprout_hf.training.methods import recipe_settings

LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"vocab_size": 128_256, "max_position_embeddings": 131_072, "intermediate_size": 8192}


@pytest.fixture
def gpu(monkeypatch):
    """A recipe chooses its settings and its code as it does on a GPU, and then runs them on the CPU."""
    monkeypatch.setattr(configs, "best_device", lambda *config: "mps")
    monkeypatch.setattr(patching, "is_on_cpu", lambda model: False)


class Counter(TorchDispatchMode):
    """Counts matmuls, attention calls and embedded tokens, and finds the most bytes that were alive at once."""

    def __init__(self):
        super().__init__()
        self.counts, self.storages = dict.fromkeys(["matmuls", "attention", "tokens", "bytes"], 0), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        self.counts["matmuls"] += name.endswith(("mm", "mm_"))
        self.counts["attention"] += "attention" in name
        self.counts["tokens"] += args[1].numel() if name == "embedding" else 0
        self.storages = {key: value for key, value in self.storages.items() if not key.expired()}
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor):
                self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.counts["bytes"] = max(self.counts["bytes"], sum(self.storages.values()))
        return output


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_on_a_gpu_a_step_takes_no_more_calls_tokens_or_memory_than_trls(tiny, gpu, method, lora, caplog):
    settings = {"max_steps": 1, "per_device_train_batch_size": 8, "save_strategy": "no", "bf16": False}
    rows = chat_rows(uneven_rows() if method == "sft" else uneven_pairs())
    args = recipe_settings(method)[-1](**settings)
    ours, _ = build_trainer(ModelArguments(str(tiny), use_peft=lora), DataArguments(validation_fraction=0), args, rows)
    cls, config = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[method]
    adapter = LoraConfig(r=16, target_modules="all-linear") if lora else None
    stock = cls(str(tiny), args=config("stock", use_cpu=True, **settings), train_dataset=rows, peft_config=adapter)
    counts = []
    for trainer in (ours, stock):
        with Counter() as counter:
            trainer.train()
        counts.append(counter.counts)
    counts[0]["bytes"] -= 3 * 8 * counts[0]["tokens"]  # a recipe collates twice: the ids, mask and labels in int64
    assert all(0 < counts[0][name] <= counts[1][name] for name in counts[0]), counts
    assert args.activation_checkpointing and args.torch_empty_cache_steps and "fast path" not in caplog.text


def test_on_a_gpu_micro_batch_tokens_still_divides_a_batch(tiny, gpu):
    sizes = []
    for flags in ({}, {"micro_batch_tokens": 200}):
        trainer, _ = trainer_for("sft", tiny, uneven_rows(), **flags)
        sizes.append(list(map(len, trainer.cut([list(trainer.train_dataset)]))))
    assert sizes[0] == [8] and len(sizes[1]) > 2


def test_the_launchers_mixed_precision_is_the_runs(gpu, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    monkeypatch.setattr(configs, "gpu_has_bfloat16", lambda device: True)
    assert ((args := SFTArguments()).fp16, args.bf16, args.mixed_precision) == (True, False, "fp16")


@pytest.mark.parametrize(
    ("family", "model_flags", "flags", "expected"),
    [
        ("qwen2", {}, {}, "fp16"),
        ("qwen2", {}, {"fp16": False}, "no"),
        ("qwen2", {"dtype": "float32"}, {}, "no"),
        ("gemma3", {}, {}, "no"),
        ("granite4 dense", {}, {}, "no"),
        ("granite4 dense", {}, {"fp16": True}, "fp16"),
    ],
)
def test_a_gpu_without_bfloat16_takes_float16_only_where_that_is_safe(
    gpu, monkeypatch, family, model_flags, flags, expected
):
    monkeypatch.setattr(configs, "best_device", lambda config=None: "cuda")
    monkeypatch.setattr(configs, "gpu_has_bfloat16", lambda device: False)
    args = SFTArguments(**flags)
    load_policy(ModelArguments(save_family(family), **model_flags), args)
    assert (args.mixed_precision, args.fp16, args.bf16) == (expected, expected == "fp16", False)


def test_a_pytorch_without_cuda_beside_an_nvidia_gpu_is_named_once(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(devices, "_warn_of_idle_gpu", cache(devices._warn_of_idle_gpu.__wrapped__))
    best_device(), best_device()
    assert caplog.text.count("install a CUDA build") == 1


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


@pytest.mark.parametrize("quantized", [{}, {"use_peft": True, "load_in_8bit": True}])
def test_check_passes_in_mixed_precision(tiny, capsys, quantized):
    sprout("check", model_name_or_path=tiny, bf16=True, use_cpu=True, per_device_train_batch_size=2, **quantized)
    assert "ok      packed examples" in capsys.readouterr().out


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
def test_a_gpus_code_gives_what_the_cpus_does(tiny, monkeypatch, method):
    def train():
        return trained(trainer_for(method, tiny, uneven_pairs(), max_steps=2)[0])

    ours = train()
    monkeypatch.setattr(patching, "is_on_cpu", lambda model: False)
    monkeypatch.delattr(Head, "__call__")
    assert_same_training(train(), ours)


def test_the_cache_grows_as_it_is_used_and_answers_are_bounded():
    decoder = kv_cache.UnpaddedDecoder(kv_cache.prepare(tiny_model()), [[1] * 100], 131_072, None)
    with torch.no_grad():
        decoder.add([[1] * 100])
    assert 100 <= decoder.cache.shape[4] < 200

    model = tiny_model(max_position_embeddings=100_000, num_hidden_layers=1)
    (answer,) = sample(model, [[1, 2]], [0], Sampling(), ())
    assert len(answer.tokens) == DEFAULT_NEW_TOKENS
    (expected,) = forward.score(model, [TokenSequence.from_tokens([1, 2, *answer.tokens], np.arange(1026) > 1)])
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_gpus_batches_are_sized_from_its_free_memory(monkeypatch, device):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_1B)).bfloat16()
    monkeypatch.setattr(LlamaForCausalLM, "device", torch.device(device))
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
    sizes = []
    for free in (4 << 30, 8 << 30):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, 80 << 30))
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda free=free: free)
        sizes.append((kv_cache.PaddedDecoder(model, 1024, None).size, forward.micro_batch_tokens(model)))
    assert [rows for rows, _ in sizes] == [32, 64]  # a row's cache has 32 MB
    assert sizes[1][1] // 2 == sizes[0][1] > 256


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
    monkeypatch.setattr(kv_cache.UnpaddedDecoder, "add", lambda decoder, prompts: exhaust(decoder.model))
    monkeypatch.setattr(forward, "_scored_states", exhaust)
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


@pytest.fixture
def fast_bfloat16(monkeypatch):
    """A CPU with bfloat16 instructions, on which even a tiny model counts as wide. Any other CPU emulates them."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(devices, "_MATMUL_BOUND_WIDTH", 1)


@pytest.mark.parametrize("lora", [{}, {"use_peft": True}], ids=["full", "lora"])
def test_a_run_in_bfloat16_resumes_in_it_bit_for_bit_on_any_cpu(tiny, fast_bfloat16, monkeypatch, threads, lora):
    run = {"model_name_or_path": tiny, "max_steps": 3, "per_device_train_batch_size": 4, "resume": True, **lora}
    sprout("sft", output_dir="whole", **run)
    sprout("sft", output_dir="wide", dtype="float32", **run)
    sprout("sft", output_dir="paused", stop_after=1, **run)
    monkeypatch.setattr(devices, "_MATMUL_BOUND_WIDTH", 10**6)
    sprout("sft", output_dir="paused", **run)
    settings = [read_json(Path(name, "run.json"))["settings"] for name in ("paused", "wide")]
    assert [(own["bf16"], own["dtype"]) for own in settings] == [
        (True, "bfloat16" if lora else "float32"),
        (False, "float32"),
    ]
    assert same_weights("whole", "paused") and not same_weights("whole", "wide")
    assert losses("whole")[-1]["eval_loss"] == pytest.approx(losses("wide")[-1]["eval_loss"], rel=2e-3)


def test_bfloat16_by_default_rounds_away_nothing_that_was_trained(tiny, fast_bfloat16):
    run = {"model_name_or_path": tiny, "max_steps": 1, "eval_strategy": "no"}
    for name, flags in {"narrow": {}, "wide": {"dtype": "float32"}, "adapter": {"use_peft": True}}.items():
        sprout("sft", output_dir=name, **run, **flags)
    narrow, wide, adapter = (load_on_device(name, DeviceOptions())[0] for name in ("narrow", "wide", "adapter"))
    assert (narrow.dtype, wide.dtype, adapter.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    torch.testing.assert_close(get_peft_model_state_dict(adapter), weights("adapter"), atol=0, rtol=0)
