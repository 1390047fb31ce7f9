"""Whether a run answers the same wherever it is shipped, and what its constraint costs. Needs llama.cpp and Ollama."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import jsonschema
from openai import OpenAI
from tqdm import tqdm
from transformers import pipeline

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import llama_server, ollama
from workload import training_rows

from sprout_hf import export
from sprout_hf.cli.arguments import tune_process
from sprout_hf.data.columns import columns_option
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.tools import argument_schemas
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tokenization.chat import find_calls
from sprout_hf.tokenization.rows import as_json
from sprout_hf.utils.display import markdown_table
from sprout_hf.utils.sampling import seeded_sample

NEW_TOKENS, PARALLEL_REQUESTS, TIMED_REQUESTS = 200, 4, 15


def value_of(text: str) -> object:
    return find_calls(text)[0] or as_json(text) or text.strip()


def is_valid(value: object, task: Task) -> bool:
    """By `jsonschema`, which shares no code with the grammar."""
    if task.kind == "labels":
        return value in task.labels
    if task.kind == "json":
        return jsonschema.Draft202012Validator(task.schema).is_valid(value)
    schemas = argument_schemas(task.tools)
    return isinstance(value, list) and all(
        call["name"] in schemas and jsonschema.Draft202012Validator(schemas[call["name"]]).is_valid(call["arguments"])
        for call in value
    )


def predict(run: str, messages: list[list[dict]], constrain: bool, dtype: str | None) -> tuple[list, float]:
    """The answers that were not cut off, and the seconds for all, which include building the grammar."""
    model = LocalModel.load(run, DeviceOptions(dtype=dtype), load_task(run), constrain)
    prompts, started = [model.with_defaults(Prompt(own)) for own in messages], time.perf_counter()
    answers = model.answer(prompts, Sampling(temperature=0, max_new_tokens=NEW_TOKENS), 0, range(len(prompts)))
    return [value_of(own.prediction) if own.ended else None for own in answers], time.perf_counter() - started


def ask(address: str, messages: list[list[dict]], **more: object) -> list:
    """With no sampling settings, so that those of the model's own files apply."""
    create = OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions.create

    def answer(chat: list[dict]) -> object:
        reply = create(model="my-model", messages=chat, max_tokens=NEW_TOKENS, **more).choices[0].message
        calls = [
            {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
            for call in reply.tool_calls or ()
        ]
        return calls or value_of(reply.content)

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(tqdm(pool.map(answer, messages), address, len(messages)))


def seconds_for_each(address: str, messages: list[list[dict]], task: Task) -> float:
    """The median time of one request at a time, with the task's tools as an application would send them."""
    seconds = []
    for chat in messages[:TIMED_REQUESTS]:
        started = time.perf_counter()
        ask(address, [chat], **({"tools": task.tools} if task.tools else {}))
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def shipped(run: str, messages: list[list[dict]], task: Task, folder: Path) -> dict[str, list]:
    stock = pipeline("text-generation", str(export(run, folder / "merged")))
    values = {"pipeline": [value_of(own[0]["generated_text"][-1]["content"]) for own in stock(messages, batch_size=10)]}
    gguf, modelfile = export(run, folder / "model.gguf", outtype="f16"), folder / "model.Modelfile"
    for name, server in {"llama-server": llama_server(gguf), "Ollama": ollama(modelfile)}.items():
        with server as address:
            values[name] = ask(address, messages)
            print(f"\n{name} takes {seconds_for_each(address, messages, task):.2f} s for a request.", flush=True)
            if task.tools:
                values[f"{name}, with the tools"] = ask(address, messages, tools=task.tools)
            if task.kind == "labels" and name == "llama-server":
                grammar = "root ::= " + " | ".join(map(json.dumps, task.labels))
                values[f"{name}, with the grammar"] = ask(address, messages, extra_body={"grammar": grammar})
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run on labels, JSON or tool calls.")
    parser.add_argument("test", help="Its test file.")
    parser.add_argument("--rounds", type=int, default=2, help="How often each way of decoding is timed.")
    parser.add_argument("--rows", type=int, default=1000, help="The most rows of the test file to draw.")
    parser.add_argument("--compared", type=int, default=50, help="How many of those go to the other programs.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="By default that of `sprout predict`.")
    args = parser.parse_args()
    tune_process()
    task = load_task(args.run)
    options = DataOptions(columns=columns_option(task.columns), validation_fraction=0)
    rows = seeded_sample(training_rows(args.test, "supervised", options), args.rows)
    messages, expected = [row["prompt"][-1:] for row in rows], [value_of(reference_of(row)) for row in rows]

    ways = {"constrained": (True, args.dtype), "free": (False, args.dtype)}
    rounds = [{name: predict(args.run, messages, *way) for name, way in ways.items()} for _ in range(args.rounds)]
    local = {name: rounds[0][name][0] for name in ways}
    lines = [[f"{len(rows)} rows", "right", "invalid", "cut off", "rows/s"]]
    for name, values in local.items():
        right = sum(own == reference for own, reference in zip(values, expected, strict=True))
        invalid = sum(own is not None and not is_valid(own, task) for own in values)
        rate = median(len(rows) / timed[name][1] for timed in rounds)
        lines.append([name, f"{right / len(rows):.1%}", str(invalid), str(values.count(None)), f"{rate:.2f}"])
    print(f"\n{markdown_table(lines)}", flush=True)

    drawn = seeded_sample(range(len(rows)), args.compared)
    lines = [[f"same of {len(drawn)}", *ways]]
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        for name, values in shipped(args.run, [messages[row] for row in drawn], task, Path(folder)).items():
            same = (sum(own[row] == value for row, value in zip(drawn, values, strict=True)) for own in local.values())
            lines.append([name, *map(str, same)])
    print(f"\n{markdown_table(lines)}")


if __name__ == "__main__":
    main()
