"""Time `sprout predict` into a folder, as one process and as two, and again with ten times the rows."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from sprout_hf.utils.display import markdown_table

ROOT = Path(__file__).parent.parent
TWO_RANKS = ["accelerate.commands.launch", "--config_file", ROOT / "recipes/accelerate/cpu_ranks.yaml", "-m"]


def write_prompts(path: Path, texts: list[str], count: int) -> Path:
    """Join the start of one text to the end of another. No two rows are alike, so that the cache answers none."""
    rng, prompts = random.Random(0), {}
    while len(prompts) < count:
        first, second = (text.split() for text in rng.sample(texts, 2))
        prompts[" ".join(first[: len(first) // 2] + second[len(second) // 2 :])] = None
    path.write_text("\n".join(prompts), "utf-8")
    return path


def predict(run: str, prompts: Path, ranks: int) -> tuple[float, float, pd.Series]:
    """Return the whole command's seconds, its largest process's peak GB, and the answers."""
    out = prompts.with_name(f"{prompts.stem}-{ranks}")
    command = [sys.executable, "-m", *(TWO_RANKS if ranks == 2 else []), "sprout_hf", "predict", run, prompts]
    started = time.perf_counter()
    process = subprocess.Popen([*command, "--out", out, "--device", "cpu"], env=os.environ | {"OMP_NUM_THREADS": "1"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("sprout predict failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, pd.read_parquet(out).prediction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run with one input column.")
    parser.add_argument("table", help="A CSV file whose first column has a few hundred of its prompts.")
    parser.add_argument("--rows", type=int, default=20_000, help="The larger of the two sizes.")
    args = parser.parse_args()
    texts = pd.read_csv(args.table).iloc[:, 0].tolist()
    lines = [["rows", "processes of one thread", "seconds", "rows/s", "peak GB of a process", "answers as with one"]]
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        for count, all_ranks in {args.rows // 10: [1], args.rows: [1, 2]}.items():
            prompts = write_prompts(Path(folder, f"{count}.txt"), texts, count)
            results = [predict(args.run, prompts, ranks) for ranks in all_ranks]
            for ranks, (seconds, peak, answers) in zip(all_ranks, results, strict=True):
                same = (answers == results[0][2]).sum()
                figures = [f"{seconds:.0f}", f"{count / seconds:.1f}", f"{peak:.2f}", f"{same:,}"]
                lines.append([f"{count:,}", str(ranks), *figures])
    print(f"\n{markdown_table(lines)}")


if __name__ == "__main__":
    main()
