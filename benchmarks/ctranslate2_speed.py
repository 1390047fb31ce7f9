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

import sprout_hf
from sprout_hf.cli.arguments import tune_process
from sprout_hf.data.columns import columns_option
from sprout_hf.engine.batching import common_prefix_length
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.serving.folders import export_folder
from sprout_hf.utils.display import markdown_table

WARM_UP = {"prompt": [{"role": "user", "content": "Hello"}]}  # so that no first call's set-up is timed
Chats = list[list[dict]]
Timed = tuple[list[str], float]  # the answers, and the seconds for all but loading the model


def ours(run: str, settings: dict, chats: Chats) -> Timed:
    tune_process()
    model = sprout_hf.load(run, device="cpu", **settings)
    model(WARM_UP)
    started = time.perf_counter()
    answers = model([{"prompt": chat} for chat in chats])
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
    generator.generate_batch([tokenizer.tokenize("Hello")], max_length=2)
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
    parser.add_argument("--bf16", action="store_true", help="Also time bfloat16, for a processor that has it.")
    args = parser.parse_args()
    options = DataOptions(columns=columns_option(load_task(args.run).columns), validation_fraction=0)
    chats = [row["prompt"][-1:] for row in training_rows(args.test, "supervised", options)]
    with tempfile.TemporaryDirectory(prefix="sprout-bench-") as folder:
        merged, converted = export_folder(args.run, Path(folder, "merged")), Path(folder, "converted")
        convert(merged, converted)
        contenders = {
            "`sprout predict`": partial(ours, args.run, {}),
            "the same, `--dtype float32`": partial(ours, args.run, {"dtype": "float32"}),
            **({"the same, `--dtype bfloat16`": partial(ours, args.run, {"dtype": "bfloat16"})} if args.bf16 else {}),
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
