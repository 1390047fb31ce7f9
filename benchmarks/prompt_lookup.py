"""How much faster a rewrite is decoded with prompt lookup than without, and whether its answers are the same."""

import argparse
import time
from dataclasses import replace
from statistics import median

from workload import training_rows

from sprout_hf.cli.arguments import tune_process
from sprout_hf.data.columns import columns_option
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.prompts import as_prompt
from sprout_hf.utils.display import markdown_table

BATCHES = {1: 20, 8: 48, None: None}  # the number of rows for each batch size; None is the default, with all rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run on rewrites.")
    parser.add_argument("test", help="Its test file.")
    parser.add_argument("--rounds", type=int, default=3, help="How often each way is timed, in turn.")
    args = parser.parse_args()
    tune_process()
    task = load_task(args.run)
    options = DataOptions(columns=columns_option(task.columns), validation_fraction=0)
    model = LocalModel.load(args.run, DeviceOptions(), task)
    every_prompt = [model.with_defaults(as_prompt(row)) for row in training_rows(args.test, "supervised", options)]
    lines = [["batch size", "rows", "rows/s without", "with", "ratio", "same answers"]]
    for batch_size, count in BATCHES.items():
        prompts, seconds, texts = every_prompt[:count], {False: [], True: []}, {}
        for rewrites in [False, True] * args.rounds:
            model.task, started = replace(task, rewrites=rewrites), time.perf_counter()
            texts[rewrites] = [own.text for own in model.answer_all(prompts, Sampling(0, batch_size=batch_size), 0)]
            seconds[rewrites].append(time.perf_counter() - started)
        plain, looked_up = (len(prompts) / median(own) for own in seconds.values())
        same = sum(map(str.__eq__, *texts.values()))
        speeds = (f"{value:.2f}" for value in (plain, looked_up, looked_up / plain))
        lines.append([str(batch_size or "default"), str(len(prompts)), *speeds, str(same)])
    print(markdown_table(lines))


if __name__ == "__main__":
    main()
