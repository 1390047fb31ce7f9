"""Measure a run as an object, as each type of GGUF file, or in a browser. Needs both servers."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import pandas as pd
import torch

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsers import WLLAMA, ask, open_site
from servers import llama_server, ollama, post

import sprout_hf
from sprout_hf.data.records import as_text
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.scoring.answers import SCORE_NAMES, kind_of, main_score, score_predictions
from sprout_hf.tasks.serving.rounding import unseen_rows
from sprout_hf.utils.display import markdown_table

ROUNDS, TIMED_ROWS, PAGE_ROWS = 3, 50, 20


def asking(address: str, gguf: Path) -> Callable[[dict], str]:
    """Return a function that sends a row to the server, in the request that the export has written."""
    request = json.loads(gguf.with_suffix(".request.json").read_bytes())

    def answer(row: dict) -> str:
        reply = post(f"{address}/v1/chat/completions", request | {"messages": row["prompt"]})["choices"][0]["message"]
        functions = [call["function"] for call in reply.get("tool_calls", ())]
        calls = [{"name": own["name"], "arguments": json.loads(own["arguments"])} for own in functions]
        return as_text(calls) if calls else reply["content"]

    return answer


def milliseconds(answer: Callable[[dict], object], rows: list[dict]) -> float:
    times = []
    for row in rows:
        started = time.perf_counter()
        answer(row)
        times.append(1000 * (time.perf_counter() - started))
    return median(times)


def one_request(args: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    loaded, gguf = sprout_hf.load(args.run), sprout_hf.export(args.run, folder / "m.gguf", outtype="f16")
    threads = torch.get_num_threads()
    with llama_server(gguf, "--threads", threads) as address, ollama(gguf.with_suffix(".Modelfile")) as other:
        ways = {"sprout_hf.load": lambda row: loaded({"prompt": row["prompt"]}), "llama-server": asking(address, gguf)}
        ways["Ollama"] = asking(other, gguf)
        # Each round has other rows, so that no cache knows them.
        parts = [rows[number * TIMED_ROWS :][:TIMED_ROWS] for number in range(ROUNDS)]
        times = pd.DataFrame([{name: milliseconds(way, part) for name, way in ways.items()} for part in parts])
    print(f"\nMedian milliseconds for one request, in each round:\n{times.round(1)}")
    requests = [{"prompt": row["prompt"]} for row in rows[:TIMED_ROWS]]
    with ThreadPoolExecutor(8) as pool:
        same = list(pool.map(sprout_hf.load(args.run), requests)) == list(map(sprout_hf.load(args.run), requests))
    print(f"Eight threads get the same answers and probabilities as one: {same}")


def types(args: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    """The export prints its own figures. This adds llama.cpp's, on the same rows."""
    task, answers = load_task(args.run), list(map(reference_of, rows))
    kind = kind_of(list(map(task.with_defaults, rows)), task)
    name = main_score(kind, answers)
    lines = [["type", "MB", f"{SCORE_NAMES[name]} in llama.cpp"]]
    for outtype in args.outtypes:
        gguf = sprout_hf.export(args.run, folder / f"{outtype}.gguf", outtype=outtype, prompts=args.test)
        with llama_server(gguf, "--threads", torch.get_num_threads()) as address, ThreadPoolExecutor(4) as pool:
            predictions = list(pool.map(asking(address, gguf), rows))
        score = score_predictions(predictions, answers, kind)[0]["scores"][name]["value"]
        lines.append([outtype, f"{gguf.stat().st_size / 1e6:.0f}", f"{score:.1%}"])
    print(f"\n{markdown_table(lines)}")


def page(args: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    """For a run on labels, with one input column."""
    site, rows = sprout_hf.export(args.run, folder / "site", format="web", wllama=WLLAMA), rows[:PAGE_ROWS]
    with llama_server(site / "model.gguf") as address:
        expected = list(map(asking(address, site / "model.gguf"), rows))
    found = []
    with open_site(site) as opened:
        taken = milliseconds(lambda row: found.append(ask(opened, row["prompt"][-1]["content"]).text_content()), rows)
    same = sum(own == other for own, other in zip(found, expected, strict=True))
    print(f"\nThe page gives llama.cpp's answer on {same} of {len(rows)} rows, in a median of {taken / 1000:.1f} s.")


def main() -> None:
    measures = {"request": one_request, "types": types, "page": page}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("run", help="A run on labels, JSON or tool calls.")
    parser.add_argument("test", help="Its test file.")
    parser.add_argument("--outtypes", nargs="+", default=["f16", "q8_0", "q5_0", "q4_0"])
    args = parser.parse_args()
    rows = unseen_rows(args.run, load_task(args.run), args.test)
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        measures[args.measure](args, rows, Path(folder))


if __name__ == "__main__":
    main()
