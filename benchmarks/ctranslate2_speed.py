"""Rows a second of `sprout predict` against CTranslate2 in int8, on a run's test file. Needs `ctranslate2`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from bench import ratios, spread
from workload import training_rows

from sprout_hf.cli.arguments import tune_process
from sprout_hf.data.columns import columns_option
from sprout_hf.engine.batching import common_prefix_length
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions, load_tokenizer
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tasks.serving.export import export
from sprout_hf.utils.display import markdown_table

Chats = list[list[dict]]
Timed = tuple[list[str], float]  # the answers, and the seconds for all but loading the model


def ours(run: str, dtype: str | None, chats: Chats) -> Timed:
    tune_process()
    model = LocalModel.load(run, DeviceOptions("cpu", dtype), load_task(run))
    started = time.perf_counter()
    prompts = [model.with_defaults(Prompt(chat)) for chat in chats]
    answers = model.answer(prompts, Sampling(temperature=0), 0, range(len(prompts)))
    return [answer.text.strip() for answer in answers], time.perf_counter() - started


def convert(merged: Path, out: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(merged)).convert(str(out), quantization="int8")


def peer(merged: Path, converted: Path, chats: Chats) -> Timed:
    """Two workers of one thread, batches of 32, and the prompts' common start as its cached `static_prompt`."""
    import ctranslate2

    generator, tokenizer = (
        ctranslate2.Generator(str(converted), inter_threads=2, intra_threads=1),
        load_tokenizer(merged),
    )
    started = time.perf_counter()
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts, shared = list(map(tokenizer.convert_ids_to_tokens, ids)), common_prefix_length(ids)
    results = generator.generate_batch(
        [prompt[shared:] for prompt in prompts],
        static_prompt=prompts[0][:shared],
        max_batch_size=32,
        max_length=256,
        include_prompt_in_result=False,
        end_token=tokenizer.eos_token,
    )
    return [tokenizer.decode(result.sequences_ids[0]).strip() for result in results], time.perf_counter() - started


def in_new_process(function: Callable, *arguments: object) -> Timed:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run on labels or JSON.")
    parser.add_argument("test", help="Its test file.")
    parser.add_argument("--rounds", type=int, default=3, help="How often each is timed, in turn.")
    args = parser.parse_args()
    options = DataOptions(columns=columns_option(load_task(args.run).columns), validation_fraction=0)
    chats = [row["prompt"][-1:] for row in training_rows(args.test, "supervised", options)]
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        merged, converted = export(args.run, Path(folder, "merged")), Path(folder, "converted")
        convert(merged, converted)
        contenders = {
            "`sprout predict`": partial(ours, args.run, None),
            "the same, `--dtype float32`": partial(ours, args.run, "float32"),
            "CTranslate2, int8": partial(peer, merged, converted),
        }
        rounds = [[in_new_process(contender, chats) for contender in contenders.values()] for _ in range(args.rounds)]
    rates = [[len(chats) / seconds for _, seconds in results] for results in zip(*rounds, strict=True)]
    lines = [[f"{len(chats)} rows", "rows/s", "against CTranslate2", "answers equal to float32's"]]
    for name, rate, (answers, _) in zip(contenders, rates, rounds[0], strict=True):
        same = sum(one == other for one, other in zip(answers, rounds[0][1][0], strict=True))
        lines.append([name, spread(rate, 1), ratios(rate, rates[-1]), f"{same / len(chats):.1%}"])
    print(f"\n{markdown_table(lines)}")


if __name__ == "__main__":
    main()
