"""Sample a story for each prompt. The weights are random, so each row is stopped at its real story's length."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from sprout_hf.cli.arguments import tune_process
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.loading.models import load_model


def with_sampler(model: Any, prompts: list[list[int]], lengths: list[int]) -> None:
    tune_process()  # as `sprout evaluate` and `sprout pairs` do
    sample(model, prompts, range(len(prompts)), Sampling(), [], lambda row, tokens: len(tokens) == lengths[row])


def with_generate(model: Any, tokenizer: Any, prompts: list[list[int]], lengths: list[int]) -> None:
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    ends = inputs["input_ids"].shape[1] + torch.tensor(lengths)
    model.generation_config.eos_token_id = None
    model.generate(
        **inputs,
        do_sample=True,
        temperature=0.8,
        top_k=50,
        max_new_tokens=max(lengths),
        stopping_criteria=[lambda ids, scores, **kwargs: ids.shape[1] >= ends],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--generate", type=int, metavar="BATCH", help="Use `generate` on batches of this size.")
    args = parser.parse_args()
    model, tokenizer = load_model(args.model)
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    prompts = [row["ids"][: row["labels"].count(-100)] for row in rows]
    lengths = [len(row["ids"]) - len(prompt) for row, prompt in zip(rows, prompts, strict=True)]

    args.out.mkdir()
    (args.out / "run.json").touch()
    if args.generate:
        for first in range(0, len(rows), args.generate):
            part = slice(first, first + args.generate)
            with_generate(model, tokenizer, prompts[part], lengths[part])
    else:
        with_sampler(model, prompts, lengths)
    (args.out / "metrics.jsonl").write_text(json.dumps({"tokens": sum(lengths)}) + "\n")


if __name__ == "__main__":
    main()
