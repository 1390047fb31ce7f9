"""Time `sprout prepare`, with the length check on, on 27 MB and 270 MB of distinct TinyStoriesInstruct records."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil
from workload import training_rows

from sprout_hf.stories.instructions import FIELDS


def write_records(rows: list[dict], path: Path, megabytes: int) -> None:
    """The stories over and over, each copy with a number that makes it distinct."""
    with path.open("w", encoding="utf-8") as file:
        for number in count():
            row = rows[number % len(rows)]
            headers = "".join(f"{label}: {row[key]}\n" for key, label in FIELDS.items() if row[key])
            file.write(f"{headers}Story: \n\n{row['completion'][0]['content']} That was day {number}.\n<|endoftext|>\n")
            if number % 100 == 0 and file.tell() > megabytes * 1e6:
                return


def measure(source: Path, out: Path) -> tuple[float, float]:
    """Seconds, with the imports, and the peak GB of the process and its workers together."""
    words = [sys.executable, "-m", "sprout_hf", "prepare", source, "--out", out, "--model", "sprout-nano"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(words, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:  # proportional sizes, since the workers share most of their pages
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children()]))
        except psutil.Error:
            continue
        time.sleep(0.5)
    if process.returncode:
        sys.exit("sprout prepare failed")
    return time.perf_counter() - started, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="A file or folder of plain stories.")
    rows = training_rows(parser.parse_args().stories, "any", limit=20_000)
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        for megabytes in (27, 270):
            source, out = Path(folder, f"{megabytes}.txt"), Path(folder, f"out-{megabytes}")
            write_records(rows, source, megabytes)
            seconds, peak = measure(source, out)
            counts = json.loads((out / "stats.json").read_text())["train"]
            print(
                f"{megabytes} MB, {counts['source']:,} training records, {counts['duplicate']} duplicates: "
                f"{seconds:.1f} s, {megabytes / seconds:.1f} MB/s, {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
