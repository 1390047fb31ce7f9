"""SFT and pretraining."""

from pathlib import Path

from bench import BATCH, SMOLLM2, STEPS, Bench, Table, speeds
from watch import Contender, race, watch

from sprout_hf import nano_path
from sprout_hf.loading.configs import load_config
from sprout_hf.loading.devices import cpu_has_bfloat16, gains_from_bfloat16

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
    return speeds(f"SFT, {size}", race(ours | peers))


def smollm2(bench: Bench) -> Table:
    return _lora(bench, "SmolLM2-135M", SMOLLM2)


def gemma(bench: Bench) -> Table:
    return _lora(bench, "a random model of Gemma 3 270M's shape", bench.work.gemma())


def _lora(bench: Bench, title: str, model: str | Path) -> Table:
    data = bench.work.conversations(LORA_BATCH * STEPS)
    contenders = _ours(bench, model, data, "--use_peft", "--per_device_train_batch_size", LORA_BATCH)
    peer = ("stock_trl", model, data, "--lora", "--batch", LORA_BATCH, "--micro_batch", 1)
    contenders["TRL, micro-batches of 1"] = bench.script(*peer, tuned=True)
    if cpu_has_bfloat16():
        contenders["the same TRL, in bfloat16"] = bench.script(*peer, "--bf16", tuned=True)
    return speeds(f"LoRA SFT, {title}", race(contenders))


def _ours(bench: Bench, model: str | Path, *recipe: object) -> dict[str, Contender]:
    ours = {"`recipes/sft.py`": bench.tune("sft", model, *recipe)}
    if gains_from_bfloat16(load_config(model)):
        ours["the same, `--bf16 false`"] = bench.tune("sft", model, *recipe, "--bf16", "false")
    elif cpu_has_bfloat16():
        ours["the same, `--bf16`"] = bench.tune("sft", model, *recipe, "--bf16")
    return ours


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
    kinds = {"the default": [], "8-bit": ["--load_in_8bit"], "4-bit": ["--load_in_4bit"]}
    batch = ("--per_device_train_batch_size", LORA_BATCH)
    return speeds(
        "LoRA SFT, 29M", race({name: bench.tune("sft", *common, *batch, *own) for name, own in kinds.items()})
    )
