"""Run the commands on inputs of a generous size and of ten times that, under a memory cap, and compare. For Linux."""

import argparse
import gzip
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from pathlib import Path

import psutil
from forking import fork
from transformers.utils.logging import disable_progress_bar

from sprout_hf import SproutConfig, SproutForCausalLM, SproutTokenizer, nano_path
from sprout_hf.utils.display import markdown_table

CAP = 3 << 30  # bytes, over what the imports take
STORY = "Once there was a small robot. It lived in a garden, and it liked to count the bees."
PREPARE = "prepare --out out --model ../model"
TRAIN = "sft --output_dir out --max_steps 1 --model_name_or_path ../model --dataset_name"


def jsonl(rows: Iterable[dict], name: str = "a.jsonl") -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def exchanges(count: int, name: str = "a.jsonl") -> str:
    return jsonl(({"prompt": f"Who is {name} {n}?", "completion": "A robot."} for n in range(count)), name)


def columns(count: int) -> str:
    names = ",".join(f"c{number}" for number in range(count))
    rows = (f"{names},Who is {n}?,A robot." for n in range(100))
    Path("a.csv").write_text("\n".join([f"{names},prompt,completion", *rows]))
    return f"{PREPARE} a.csv"


def turns(count: int, flags: str = "") -> str:
    def conversation(row: int) -> list[dict]:
        return [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n} of {row}."} for n in range(count)]

    return (
        f"{TRAIN} {jsonl({'messages': conversation(row)} for row in range(16))} --per_device_train_batch_size 1 {flags}"
    )


def run_of(character: str, count: int) -> str:
    return (
        f"prepare --out out {jsonl({'story': f'{STORY} {n} {character * count} x'} for n in range(10))} --swap_rate 1"
    )


def long_row(tokens: int) -> str:
    data = jsonl([{"prompt": "Go on.", "completion": " robot" * tokens}])
    return f"{TRAIN.replace('model ', 'wide ')} {data} --micro_batch_tokens 256"


def aliases(depth: int) -> str:
    levels = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(depth))
    Path("a.yaml").write_text("\n".join(["a0: &a0 [1]", *levels]))
    return "sft --config a.yaml"


def blank_lines(count: int) -> str:
    Path("a.jsonl.gz").write_bytes(gzip.compress(b"\n" * count))
    return f"{PREPARE} a.jsonl.gz"


CASES: dict[str, tuple[int, Callable[[int], str]]] = {
    "rows": (20_000, lambda count: f"{PREPARE} {exchanges(count)}"),
    "validation rows": (3_000, lambda count: f"{TRAIN} {exchanges(16)} --validation {exchanges(count, 'v.jsonl')}"),
    "rows to predict": (
        5_000,
        lambda count: f"predict ../model {exchanges(count)} --max_new_tokens 1 --out out.parquet",
    ),
    "columns": (1_000, columns),
    "turns": (100, turns),
    "turns, all trained": (100, lambda count: turns(count, "--assistant_only_loss")),
    "dots in a row": (30_000, lambda count: run_of(".", count)),
    "letters in a word": (30_000, lambda count: run_of("a", count)),
    "tokens in a row, vocabulary 128k": (1_200, long_row),
    "levels of YAML aliases": (6, aliases),
    "gzipped blank lines": (10_000_000, blank_lines),
}


def save_models() -> None:
    tokenizer = SproutTokenizer.from_pretrained(nano_path())
    for name, vocabulary in (("model", len(tokenizer)), ("wide", 128_000)):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32_768}
        SproutForCausalLM(SproutConfig(vocab_size=vocabulary, **sizes)).save_pretrained(name)
        tokenizer.save_pretrained(name)


def measure(case: Callable[[int], str], size: int) -> str:
    def cap() -> None:
        sys.stderr = Path("errors").open("w", buffering=1)  # noqa: SIM115
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + CAP,) * 2)

    with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
        words = case(size).split()
        started, process, peak = time.perf_counter(), fork(words, cap), 0
        while process.is_alive():
            peak = max(peak, own_memory(process.pid))
            process.join(0.05)
        seconds, said = time.perf_counter() - started, Path("errors").read_text()
    if process.exitcode not in (0, 2) or "out of memory" in said:
        sys.exit(f"{' '.join(words)} failed:\n{said[-2000:]}")
    return f"refused in {seconds:.1f} s" if process.exitcode else f"{seconds:.1f} s, {peak / 1e6:,.0f} MB"


def own_memory(pid: int | None) -> int:
    """Of a process and its workers, without the pages that they share with the imports."""
    try:
        family = [process := psutil.Process(pid), *process.children()]
        return sum(own.memory_full_info().uss for own in family)
    except psutil.Error:
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    names, rows = parser.parse_args().only, [["input", "size", "at that size", "at ten times it"]]
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder, chdir(folder):
        sys.modules["torch"].set_num_threads(1)  # a forked process could not use this one's threads
        disable_progress_bar()
        save_models()
        for name in names:
            size, case = CASES[name]
            rows.append([name, f"{size:,}", measure(case, size), measure(case, 10 * size)])
            print(" ", *rows[-1], sep="  ", file=sys.stderr, flush=True)
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
