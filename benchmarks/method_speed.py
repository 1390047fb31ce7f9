"""DPO, ORPO, KTO, GRPO, and the Tinker server."""

from pathlib import Path

from bench import BATCH, ROOT, SMOLLM2, STEPS, Bench, Table, peaks, ratios, speeds, spread, whole_runs
from watch import Contender, race

from sprout_hf import nano_path

PAIR_BATCH = 8
_PREDICTED_ROWS, _PREDICTIONS = 128, 13
_REWARD = ("--reward", f"{ROOT}/benchmarks/contenders/reward.py:variety", "--learning_rate", 1e-6)


def preference(bench: Bench) -> Table:
    """Whole runs, so that our pass over the reference counts."""
    data = bench.work.pairs(PAIR_BATCH * STEPS)
    rows = [["steps/s, sprout-nano", "ours", "stock TRL", "ratio", "peak memory"]]
    for method, batch in {"dpo": PAIR_BATCH, "orpo": PAIR_BATCH, "kto": 2 * PAIR_BATCH}.items():
        ours = bench.tune(method, nano_path(), data, "--per_device_train_batch_size", batch)
        stock = bench.script("stock_trl", nano_path(), data, "--method", method, "--batch", batch)
        rows.append([method.upper(), *whole_runs(STEPS, *race({method: ours, "stock": stock}).values())])
    return rows


def grpo(bench: Bench) -> Table:
    return _grpo(bench, "sprout-nano", nano_path(), 256, [], [])


def grpo_smollm2(bench: Bench) -> Table:
    return _grpo(bench, "SmolLM2-135M with LoRA", SMOLLM2, 32, ["--use_peft"], ["--lora"])


def _grpo(bench: Bench, title: str, model: str, length: int, our_flags: list[str], their_flags: list[str]) -> Table:
    """Two prompts a step, with eight completions each. The rate is TRL's, so that they stay as long."""
    data, most = bench.work.prompts(2 * STEPS), ("--max_completion_length", length)
    ours = bench.tune("grpo", model, data, *most, *_REWARD, *our_flags)
    stock = bench.script("stock_trl", model, data, "--method", "grpo", *most, *their_flags)
    return _step_times(f"GRPO, {title}, up to {length} tokens", {"ours": ours, "stock TRL": stock})


def tinker(bench: Bench) -> Table:
    script = ("tinker_steps", nano_path(), bench.work.tokens(BATCH * STEPS))
    contenders = {"in process": bench.script(*script), "over HTTP": bench.script(*script, "--http")}
    return [row[:-1] for row in _step_times("LoRA on sprout-nano", contenders)]  # only one process's memory is known


def _step_times(title: str, contenders: dict[str, Contender]) -> Table:
    one, other = race(contenders).values()
    times = (spread(own.step_seconds, 2) for own in (one, other))
    row = [title, *times, ratios(other.step_seconds, one.step_seconds), peaks(one, other)]
    return [["seconds a step", *contenders, "ratio", "peak memory"], row]


def engine_paths(bench: Bench) -> Table:
    """Each second implementation in the engine, with and without, on a job that it is meant for."""
    work, rows = bench.work, BATCH * STEPS
    under_one_prompt = ("sft", nano_path(), work.under_system_prompts(rows, shared=True))
    four_rows = ("--per_device_train_batch_size", 4)
    jobs = {
        "shared prefixes": under_one_prompt,
        "layer loop, SmolLM2 with LoRA": (
            "sft",
            SMOLLM2,
            work.under_system_prompts(4 * STEPS, shared=True),
            "--use_peft",
            *four_rows,
        ),
        "onednn, 29M in float32": (
            "sft",
            work.sprout("29M"),
            work.conversations(4 * STEPS),
            *four_rows,
            "--bf16",
            "false",
        ),
        "second worker": ("sft", nano_path(), work.conversations(rows)),
        "layer loop, GRPO": ("grpo", nano_path(), work.prompts(2 * STEPS), "--max_completion_length", 256, *_REWARD),
    }
    table = [["seconds a step", "with", "without", "ratio", "peak memory"]]
    for name, job in jobs.items():
        without = bench.tune(*job, without=name.partition(",")[0])
        table.append(_step_times(name, {"with": bench.tune(*job), "without": without})[1])
    return table


def against(bench: Bench, other: Path, size: str, method: str) -> Table:
    """The same job in this checkout and in the `other`."""
    work, checkouts = bench.work, {"this checkout": ROOT, "the other": other}
    if method == "predict":
        return _predict_against(bench, checkouts, size)
    if method == "grpo":
        flags = [work.prompts(2 * STEPS), "--max_completion_length", 64, *_REWARD]
    elif method == "sft":
        flags = [work.conversations(BATCH * STEPS)]
    else:
        flags = [work.pairs(PAIR_BATCH * STEPS), "--per_device_train_batch_size", PAIR_BATCH]
    contenders = {name: bench.tune(method, work.sprout(size), *flags, checkout=at) for name, at in checkouts.items()}
    return speeds(f"{method.upper()}, {size}", race(contenders))


def _predict_against(bench: Bench, checkouts: dict[str, Path], size: str) -> Table:
    """A prediction is one step, so the checkouts take turns at a short job, which evens out a machine's noise."""
    job = ("predicting", bench.work.sprout(size), bench.work.messages(_PREDICTED_ROWS), "--tokens", 32)
    results = race({name: bench.script(*job, "--repeats", _PREDICTIONS, checkout=at) for name, at in checkouts.items()})
    rates = [[_PREDICTED_ROWS / seconds for seconds in result.step_seconds] for result in results.values()]
    row = [*map(spread, rates), ratios(*rates), peaks(*results.values())]
    return [[f"predict, {size}", *checkouts, "ratio", "peak memory"], ["rows/s", *row]]
