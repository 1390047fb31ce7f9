"""Run the recipes and their contenders in turn, each in its own process, on the same stories, and print tables."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from watch import Measurement, watch
from workload import SIZES, Workload

from sprout_hf.cli.console import command
from sprout_hf.engine.matmul import onednn_linear, prefers_onednn
from sprout_hf.markdown import table

ROOT = Path(__file__).parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, PAIR_BATCH, STORIES = 16, 8, 256
STEPS = {"1.6M": 12, "29M": 3}
PRETRAIN_STEPS = 80
RATES = {"adamw_torch_fused": (1e-3, 3e-3, 8e-3), "muon": (3e-3, 8e-3, 2e-2)}
Table = list[list[str]]


class Bench:
    def __init__(self, work: Workload) -> None:
        self.work, self.out = work, work.folder / "out"

    def recipe(self, name: str, *flags: object) -> Measurement:
        launch = [Path(sys.executable).with_name("accelerate"), "launch", ROOT / f"recipes/{name}.py", "--use_cpu"]
        return self._run(name, [*launch, "--output_dir", self.out, *flags])

    def tune(self, name: str, model: object, data: Path, *flags: object) -> Measurement:
        once = ["--num_train_epochs", 1, "--validation_fraction", 0]
        return self.recipe(name, "--model_name_or_path", model, "--dataset_name", data, *once, *flags)

    def contender(self, name: str, model: object, data: Path, *flags: object) -> Measurement:
        script = ROOT / f"benchmarks/contenders/{name}.py"
        return self._run(" ".join(map(str, [name, *flags])), [sys.executable, script, model, data, self.out, *flags])

    def _run(self, label: str, words: list[object]) -> Measurement:
        result = watch(words, self.out)
        print(f"  {label}: {result.seconds:.1f} s", file=sys.stderr, flush=True)
        return result


def matrix_product_rate() -> float:
    """The best float32 FLOP/s over a few seconds of large products, from either library where we use oneDNN."""
    matrix, fastest = torch.randn(2048, 2048), float("inf")
    for product in [torch.mm, onednn_linear if prefers_onednn() else torch.mm] * 15:
        started = time.perf_counter()
        product(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * 2048**3 / fastest


def speeds(title: str, results: dict[str, Measurement]) -> Table:
    """The first result is ours."""
    ours = next(iter(results.values())).tokens_per_second
    rows = [
        [name, f"{own.tokens_per_second:,.0f}", f"{ours / own.tokens_per_second:.2f}x", f"{own.peak_gb:.2f} GB"]
        for name, own in results.items()
    ]
    return [[title, "tokens/s", "first row against it", "peak memory"], *rows]


def sft(bench: Bench, size: str) -> Table:
    work, count = bench.work, BATCH * STEPS[size]
    plain = ("plain_loop", work.sprout(size), work.tokens(count))
    stock = ("stock_trl", work.llama(size), work.conversations(count))
    results = {
        "`recipes/sft.py`": bench.tune("sft", work.sprout(size), work.conversations(count)),
        "the original's method": bench.contender(*plain),
        **{f"the original's, micro-batches of {n}": bench.contender(*plain, "--micro_batch", n) for n in (1, 2)},
        "stock TRL": bench.contender(*stock),
        "stock TRL, micro-batches of 1": bench.contender(*stock, "--micro_batch", 1),
        # A packed row holds about two stories.
        "stock TRL, packed, micro-batches of 1": bench.contender(*stock, "--packing", "--batch", 8, "--micro_batch", 1),
    }
    limit = (rate := matrix_product_rate()) / work.flops_per_token(size, count)
    share = results["`recipes/sft.py`"].tokens_per_second / limit
    last = [f"the limit, at {rate / 1e9:.0f} GFLOP/s", f"{limit:,.0f}", f"{share:.0%}", ""]
    return [*speeds(f"SFT, {size}", results), last]


def preference(bench: Bench, size: str) -> Table:
    """Whole runs, so that our pass over the reference counts."""
    count = PAIR_BATCH * (STEPS[size] * 2 // 3)
    data, rows = bench.work.pairs(count), [[f"pairs/s, {size}", "ours", "stock TRL", "ratio", "peak memory"]]
    for method in ("dpo", "orpo"):
        ours = bench.tune(method, bench.work.sprout(size), data, "--per_device_train_batch_size", PAIR_BATCH)
        stock = bench.contender("stock_trl", bench.work.llama(size), data, "--method", method, "--batch", PAIR_BATCH)
        rows.append([method.upper(), *_against(count, ours, stock)])
    return rows


def sampling(bench: Bench, size: str) -> Table:
    data = bench.work.tokens(STORIES)
    ours = bench.contender("sampling", bench.work.sprout(size), data)
    stock = bench.contender("sampling", bench.work.llama(size), data, "--generate", 64)
    header = [f"stories/s, {size}", "ours", "`generate`, batches of 64", "ratio", "peak memory"]
    return [header, [f"{STORIES} stories", *_against(STORIES, ours, stock)]]


def _against(count: int, ours: Measurement, stock: Measurement) -> list[str]:
    rates = [f"{count / result.seconds:.2f}" for result in (ours, stock)]
    return [*rates, f"{stock.seconds / ours.seconds:.2f}x", f"{ours.peak_gb:.2f} GB against {stock.peak_gb:.2f} GB"]


def smollm2(bench: Bench) -> Table:
    data = bench.work.conversations(8 * 3)
    results = {
        "`recipes/sft.py`": bench.tune("sft", SMOLLM2, data, "--use_peft", "--per_device_train_batch_size", 8),
        "stock TRL": bench.contender("stock_trl", SMOLLM2, data, "--lora", "--batch", 8),
    }
    return speeds("LoRA SFT, SmolLM2-135M, batches of 8", results)


def optimizers(bench: Bench) -> Table:
    """AdamW at each rate, then Muon with the steps that fit in under 70% of the best AdamW run's time."""
    common = ["--dataset_name", bench.work.stories, "--tokenizer_name", bench.work.sprout("1.6M")]
    rows = [["pretraining, 1.6M", "peak rate", "steps", "seconds", "validation loss"]]

    def run(optimizer: str, rate: float, steps: int) -> tuple[float, float]:
        result = bench.recipe("pretrain", *common, "--optim", optimizer, "--learning_rate", rate, "--max_steps", steps)
        seconds = sum(tokens for _, tokens in result.steps) / result.tokens_per_second
        rows.append([optimizer, f"{rate:g}", str(steps), f"{seconds:.1f}", f"{result.log[-1]['eval_loss']:.3f}"])
        return result.log[-1]["eval_loss"], seconds

    _, seconds = min(run("adamw_torch_fused", rate, PRETRAIN_STEPS) for rate in RATES["adamw_torch_fused"])
    muon_step = bench.recipe("pretrain", *common, "--optim", "muon", "--max_steps", 12, "--eval_strategy", "no")
    steps = int(0.68 * seconds * muon_step.tokens_per_second / muon_step.steps[0][1])
    for rate in RATES["muon"]:
        run("muon", rate, steps)
    return rows


def more_data(bench: Bench) -> Table:
    common = ["--model_name_or_path", bench.work.sprout("1.6M"), "--dataset_name", bench.work.stories]
    common += ["--max_steps", 20, "--eval_strategy", "no"]
    results = {f"{n} x the stories": bench.recipe("sft", *common, "--draws", n) for n in (1, 10)}
    return speeds("SFT, 1.6M", results)


def quantized(bench: Bench) -> Table:
    common = (bench.work.sprout("29M"), bench.work.conversations(8 * 3), "--use_peft")
    kinds = {"float32": [], "8-bit": ["--load_in_8bit"], "4-bit": ["--load_in_4bit"]}
    results = {
        name: bench.tune("sft", *common, "--per_device_train_batch_size", 8, *flags) for name, flags in kinds.items()
    }
    return speeds("LoRA SFT, 29M, batches of 8", results)


FOR_EACH_SIZE: dict[str, Callable[[Bench, str], Table]] = {f.__name__: f for f in (sft, preference, sampling)}
ONCE: dict[str, Callable[[Bench], Table]] = {f.__name__: f for f in (smollm2, optimizers, more_data, quantized)}


@command
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="A file or folder with a few thousand stories: make bench STORIES=...")
    parser.add_argument("--only", nargs="+", choices=[*FOR_EACH_SIZE, *ONCE], default=[*FOR_EACH_SIZE, *ONCE])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        bench = Bench(Workload(args.stories, Path(folder)))
        for name in args.only:
            tables = (FOR_EACH_SIZE[name](bench, size) for size in args.sizes) if name in FOR_EACH_SIZE else None
            for rows in tables or [ONCE[name](bench)]:
                print(f"\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
