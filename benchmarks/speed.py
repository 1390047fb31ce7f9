"""Run the recipes and their contenders in turn, each in its own process, on the same stories, and print tables."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from watch import Measurement, watch
from workload import SIZES, Workload

from sprout_hf import nano_path
from sprout_hf.cli.console import command
from sprout_hf.engine.matmul import onednn_linear, prefers_onednn
from sprout_hf.markdown import table

ROOT = Path(__file__).parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, PAIR_BATCH, STORIES = 16, 8, 256
STEPS = {"1.6M": 12, "29M": 3}
PRETRAIN_STEPS = 80
REPEATS = 3
ROUNDS, TIMED_STEPS = 2, 5  # steps in each round
_STEP_HEADER = ["seconds a step", "ours", "stock TRL", "ratio", "peak memory"]
METHODS = ["sft", "dpo", "orpo"]
RATES = {"adamw_torch_fused": (1e-3, 3e-3, 8e-3), "muon": (3e-3, 8e-3, 2e-2)}
Table = list[list[str]]


class Bench:
    def __init__(self, work: Workload, checkout: Path = ROOT) -> None:
        self.work, self.out, self.checkout = work, work.folder / "out", checkout

    def recipe(self, name: str, *flags: object) -> Measurement:
        launch = [Path(sys.executable).with_name("accelerate"), "launch", self.checkout / f"recipes/{name}.py"]
        return self._run(name, [*launch, "--use_cpu", "--output_dir", self.out, *flags])

    def tune(self, name: str, model: object, data: Path, *flags: object) -> Measurement:
        once = ["--num_train_epochs", 1, "--validation_fraction", 0]
        return self.recipe(name, "--model_name_or_path", model, "--dataset_name", data, *once, *flags)

    def contender(self, name: str, model: object, data: Path, *flags: object) -> Measurement:
        script = ROOT / f"benchmarks/contenders/{name}.py"
        return self._run(" ".join(map(str, [name, *flags])), [sys.executable, script, model, data, self.out, *flags])

    def _run(self, label: str, words: list[object]) -> Measurement:
        result = watch(words, self.out, PYTHONPATH=str(self.checkout))
        print(f"  {label}: {result.seconds:.1f} s", file=sys.stderr, flush=True)
        return result


def matmul_rate() -> float:
    """The best float32 FLOP/s over a few seconds of large matmuls, from either library where we use oneDNN."""
    matrix, fastest = torch.randn(2048, 2048), float("inf")
    for matmul in [torch.mm, onednn_linear if prefers_onednn() else torch.mm] * 15:
        started = time.perf_counter()
        matmul(matrix, matrix)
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
    limit = (rate := matmul_rate()) / work.flops_per_token(size, count)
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


def kto(bench: Bench) -> Table:
    """Whole runs, so that our pass over the reference counts."""
    data = bench.work.pairs(BATCH * TIMED_STEPS // 2)
    runs = _turn_about(
        lambda: bench.tune("kto", nano_path(), data),
        lambda: bench.contender("stock_trl", nano_path(), data, "--method", "kto"),
    )
    ours, stock = ([run.seconds / len(run.steps) for run in own] for own in runs)
    return [_STEP_HEADER, _step_row("KTO, sprout-nano", ours, stock, runs)]


def grpo(bench: Bench) -> Table:
    return _grpo(bench, "sprout-nano", nano_path(), 256, [], [])


def grpo_smollm2(bench: Bench) -> Table:
    return _grpo(bench, "SmolLM2-135M with LoRA", SMOLLM2, 64, ["--use_peft"], ["--lora"])


def _grpo(bench: Bench, title: str, model: str, length: int, our_flags: list[str], their_flags: list[str]) -> Table:
    """Two prompts a step, with eight completions each. The rate is TRL's, so that they stay as long."""
    data, most = bench.work.prompts(2 * (TIMED_STEPS + 1)), ("--max_completion_length", length)
    reward = ("--reward", f"{ROOT}/benchmarks/contenders/reward.py:variety", "--learning_rate", 1e-6)
    runs = _turn_about(
        lambda: bench.tune("grpo", model, data, *most, *reward, *our_flags),
        lambda: bench.contender("stock_trl", model, data, "--method", "grpo", *most, *their_flags),
    )
    ours, stock = ([seconds for run in own for seconds in run.step_seconds] for own in runs)
    return [_STEP_HEADER, _step_row(f"GRPO, {title}, up to {length} tokens", ours, stock, runs)]


def _turn_about(*contenders: Callable[[], Measurement]) -> list[tuple[Measurement, ...]]:
    return list(zip(*([run() for run in contenders] for _ in range(ROUNDS)), strict=True))


def _step_row(title: str, ours: list[float], stock: list[float], runs: list[tuple[Measurement, ...]]) -> list[str]:
    peaks = " against ".join(f"{max(run.peak_gb for run in own):.2f} GB" for own in runs)
    return [title, _spread(ours, 2), _spread(stock, 2), f"{median(stock) / median(ours):.2f}x", peaks]


def against(bench: Bench, other: Bench, size: str, methods: list[str]) -> Table:
    """The recipes of two checkouts, turn about. Whole runs, so that DPO's pass over the reference counts."""
    rows = [[f"tokens/s, {size}", "this checkout", "the other", "ratio", "peak memory"]]
    work, pairs = bench.work, PAIR_BATCH * (STEPS[size] * 2 // 3)
    for method in methods:
        data, batch = (
            (work.conversations(BATCH * STEPS[size]), BATCH) if method == "sft" else (work.pairs(pairs), PAIR_BATCH)
        )
        flags = (method, work.sprout(size), data, "--per_device_train_batch_size", batch)
        runs = list(zip(*([own.tune(*flags) for own in (bench, other)] for _ in range(REPEATS)), strict=True))
        rates = [[sum(tokens for _, tokens in run.steps) / run.seconds for run in own] for own in runs]
        peaks = " against ".join(f"{max(run.peak_gb for run in own):.2f} GB" for own in runs)
        rows.append([method.upper(), *map(_spread, rates), f"{median(rates[0]) / median(rates[1]):.2f}x", peaks])
    return rows


def drop_in(bench: Bench) -> Table:
    """One script under `SFTConfig`, with either trainer class. Nothing tunes the allocator."""
    common = ("stock_trl", nano_path(), bench.work.conversations(BATCH * STEPS["1.6M"]))
    runs = zip(
        *([bench.contender(*common, "--drop_in"), bench.contender(*common)] for _ in range(REPEATS)), strict=True
    )
    ours, stock = ([run.tokens_per_second for run in own] for own in runs)
    header = ["tokens/s, sprout-nano", "`SproutSFTTrainer`", "`SFTTrainer`", "ratio"]
    return [header, ["SFT", _spread(ours), _spread(stock), f"{median(ours) / median(stock):.2f}x"]]


def _spread(values: list[float], digits: int = 0) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def sampling(bench: Bench, size: str) -> Table:
    data = bench.work.tokens(STORIES)
    ours = bench.contender("sampling", bench.work.sprout(size), data)
    stock = bench.contender("sampling", bench.work.llama(size), data, "--generate", 64)
    header = [f"stories/s, {size}", "ours", "`generate`, batches of 64", "ratio", "peak memory"]
    return [header, [f"{STORIES} stories", *_against(STORIES, ours, stock)]]


def _against(count: int, ours: Measurement, stock: Measurement) -> list[str]:
    rates = [f"{count / result.seconds:.2f}" for result in (ours, stock)]
    return [*rates, f"{stock.seconds / ours.seconds:.2f}x", f"{ours.peak_gb:.2f} GB against {stock.peak_gb:.2f} GB"]


def predict_labels(bench: Bench) -> Table:
    return _predict(bench, count=600, tokens=8)


def predict_text(bench: Bench) -> Table:
    return _predict(bench, count=128, tokens=128)


def _predict(bench: Bench, count: int, tokens: int) -> Table:
    common = ("predicting", SMOLLM2, bench.work.messages(count), "--tokens", tokens)
    ours, rows = bench.contender(*common), []
    for size in (64, 128):
        stock = bench.contender(*common, "--pipeline", size)
        same = sum(one == other for one, other in zip(ours.log[0]["answers"], stock.log[0]["answers"], strict=True))
        rows.append([f"batches of {size}", *_against(count, ours, stock), f"{same} of {count}"])
    title = f"rows/s, up to {tokens} tokens"
    return [[title, "`sprout predict`", "`pipeline`", "ratio", "peak memory", "same answers"], *rows]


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
ONCE: dict[str, Callable[[Bench], Table]] = {
    f.__name__: f
    for f in (drop_in, kto, grpo, grpo_smollm2, predict_labels, predict_text, smollm2, optimizers, more_data, quantized)
}


@command
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="A file or folder with a few thousand stories: make bench STORIES=...")
    parser.add_argument("--only", nargs="+", choices=[*FOR_EACH_SIZE, *ONCE], default=[*FOR_EACH_SIZE, *ONCE])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Only compare the recipes with its own.")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="Those to compare with it.")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        bench = Bench(Workload(args.stories, Path(folder)))
        for size in args.sizes if args.against else ():
            print(
                f"\n{table(against(bench, Bench(bench.work, args.against.resolve()), size, args.methods))}", flush=True
            )
        for name in () if args.against else args.only:
            tables = (FOR_EACH_SIZE[name](bench, size) for size in args.sizes) if name in FOR_EACH_SIZE else None
            for rows in tables or [ONCE[name](bench)]:
                print(f"\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
