"""SFT and pretraining."""

import time

import torch
from bench import BATCH, SMOLLM2, STEPS, Bench, Table, speeds
from watch import Contender, race, watch

from sprout_hf import nano_path
from sprout_hf.engine.linear import onednn_linear, prefers_onednn
from sprout_hf.loading.models import cpu_has_bfloat16

LORA_BATCH = 4
PRETRAIN_STEPS = 80
RATES = {"adamw_torch_fused": (1e-3, 3e-3, 8e-3), "muon": (3e-3, 8e-3, 2e-2)}


def sft(bench: Bench, size: str) -> Table:
    work, count = bench.work, BATCH * STEPS
    plain = ("plain_loop", work.sprout(size), work.tokens(count), "--micro_batch")
    stock = ("stock_trl", work.llama(size), work.conversations(count))
    best = 2 if size == "1.6M" else 1
    peers = {
        f"a plain loop, micro-batches of {best}": bench.script(*plain, best, tuned=True),
        "a plain loop, `torch.compile`": bench.script(*plain, best, "--compile", tuned=True),
        "TRL, micro-batches of 1": bench.script(*stock, "--micro_batch", 1, tuned=True),
        "stock TRL": bench.script(*stock),
    }
    ours = _ours(bench, work.sprout(size), work.conversations(count))
    return _with_limit(f"SFT, {size}", ours | peers, work.flops_per_token(work.sprout(size), count))


def smollm2(bench: Bench) -> Table:
    data = bench.work.conversations(count := LORA_BATCH * STEPS)
    ours = _ours(bench, SMOLLM2, data, "--use_peft", "--per_device_train_batch_size", LORA_BATCH)
    peer = bench.script("stock_trl", SMOLLM2, data, "--lora", "--batch", LORA_BATCH, "--micro_batch", 1, tuned=True)
    flops = bench.work.flops_per_token(SMOLLM2, count, lora=True)
    return _with_limit("SFT, SmolLM2-135M with LoRA", ours | {"TRL, micro-batches of 1": peer}, flops)


def _ours(bench: Bench, *recipe: object) -> dict[str, Contender]:
    ours = {"`recipes/sft.py`": bench.tune("sft", *recipe)}
    if cpu_has_bfloat16():
        ours["the same, `--bf16`"] = bench.tune("sft", *recipe, "--bf16")
    if prefers_onednn():
        ours["the same, on the others' MKL"] = bench.tune("sft", *recipe, without="onednn")
    return ours


def _with_limit(title: str, contenders: dict[str, Contender], flops_per_token: float) -> Table:
    rates: list[float] = []
    results = race(contenders, lambda: rates.append(matmul_rate()))
    limit = max(rates) / flops_per_token
    share = next(iter(results.values())).tokens_per_second / limit
    return [
        *speeds(title, results),
        [f"the limit, at {max(rates) / 1e9:.0f} GFLOP/s", f"{limit:,.0f}", f"{share:.0%}", "", ""],
    ]


def matmul_rate() -> float:
    """The best float32 FLOP/s of a few large matmuls, from either library where we use oneDNN."""
    matrix, fastest = torch.randn(2048, 2048), float("inf")
    for matmul in [torch.mm, onednn_linear if prefers_onednn() else torch.mm] * 2:
        started = time.perf_counter()
        matmul(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * 2048**3 / fastest


def system_prompt(bench: Bench) -> Table:
    shared, own = (bench.work.under_system_prompts(BATCH * STEPS, shared) for shared in (True, False))
    contenders = {
        "one system prompt": bench.tune("sft", nano_path(), shared),
        "each row has its own": bench.tune("sft", nano_path(), own),
        "one system prompt, stock TRL": bench.script("stock_trl", nano_path(), shared),
    }
    return speeds("SFT, sprout-nano", race(contenders))


def drop_in(bench: Bench) -> Table:
    """One script under `SFTConfig`, with either trainer class. Nothing tunes the allocator."""
    script = ("stock_trl", nano_path(), bench.work.conversations(BATCH * STEPS))
    contenders = {"`SproutSFTTrainer`": bench.script(*script, "--drop_in"), "`SFTTrainer`": bench.script(*script)}
    return speeds("one script, sprout-nano", race(contenders))


def second_run(bench: Bench) -> Table:
    flags = ("--dataset_name", bench.work.stories, "--max_steps", 1, "--eval_strategy", "no")
    runs = {name: watch(bench.recipe("sft", *flags)) for name in ("first run", "second run")}
    return [
        ["SFT on all the stories", "launch to first step"],
        *([name, f"{own.steps[0][0]:.0f} s"] for name, own in runs.items()),
    ]


def optimizers(bench: Bench) -> Table:
    """AdamW at each rate, then Muon with the steps that fit in under 70% of the best AdamW run's time."""
    common = ["--dataset_name", bench.work.stories, "--tokenizer_name", bench.work.sprout("1.6M")]
    rows = [["pretraining, 1.6M", "peak rate", "steps", "seconds", "validation loss"]]

    def run(optimizer: str, rate: float, steps: int) -> tuple[float, float]:
        flags = ("--optim", optimizer, "--learning_rate", rate, "--max_steps", steps)
        result = watch(bench.recipe("pretrain", *common, *flags))
        seconds = sum(tokens for _, tokens in result.steps) / result.tokens_per_second
        rows.append([optimizer, f"{rate:g}", str(steps), f"{seconds:.1f}", f"{result.log[-1]['eval_loss']:.3f}"])
        return result.log[-1]["eval_loss"], seconds

    _, seconds = min(run("adamw_torch_fused", rate, PRETRAIN_STEPS) for rate in RATES["adamw_torch_fused"])
    muon_step = watch(bench.recipe("pretrain", *common, "--optim", "muon", "--max_steps", 12, "--eval_strategy", "no"))
    steps = int(0.68 * seconds * muon_step.tokens_per_second / muon_step.steps[0][1])
    for rate in RATES["muon"]:
        run("muon", rate, steps)
    return rows


def quantized(bench: Bench) -> Table:
    common = (bench.work.sprout("29M"), bench.work.conversations(LORA_BATCH * STEPS), "--use_peft")
    kinds = {"float32": [], "8-bit": ["--load_in_8bit"], "4-bit": ["--load_in_4bit"]}
    batch = ("--per_device_train_batch_size", LORA_BATCH)
    return speeds(
        "LoRA SFT, 29M", race({name: bench.tune("sft", *common, *batch, *own) for name, own in kinds.items()})
    )
