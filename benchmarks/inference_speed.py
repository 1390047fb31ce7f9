"""Sampling and predictions. Each is one step, so they run one after the other."""

from bench import SMOLLM2, Bench, Table, whole_runs
from watch import watch

STORIES = 256


def sampling(bench: Bench, size: str) -> Table:
    data = bench.work.tokens(STORIES)
    ours = watch(bench.script("sampling", bench.work.sprout(size), data))
    stock = watch(bench.script("sampling", bench.work.llama(size), data, "--generate", 64))
    header = [f"stories/s, {size}", "ours", "`generate`, batches of 64", "ratio", "peak memory"]
    return [header, [f"{STORIES} stories", *whole_runs(STORIES, ours, stock)]]


def predict_labels(bench: Bench) -> Table:
    return _predict(bench, count=600, tokens=8)


def predict_text(bench: Bench) -> Table:
    return _predict(bench, count=128, tokens=128)


def _predict(bench: Bench, count: int, tokens: int) -> Table:
    common = ("predicting", SMOLLM2, bench.work.messages(count), "--tokens", tokens)
    ours, rows = watch(bench.script(*common)), []
    for size in (64, 128):
        stock = watch(bench.script(*common, "--pipeline", size))
        same = sum(one == other for one, other in zip(ours.log[0]["answers"], stock.log[0]["answers"], strict=True))
        rows.append([f"batches of {size}", *whole_runs(count, ours, stock), f"{same} of {count}"])
    title = f"rows/s, up to {tokens} tokens"
    return [[title, "`sprout predict`", "`pipeline`", "ratio", "peak memory", "same answers"], *rows]
