"""The models and rows that every contender gets."""

import csv
import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sprout_hf import DataOptions, SproutConfig, SproutForCausalLM, SproutTokenizer, nano_path
from sprout_hf.data.opening import open_data
from sprout_hf.data.splitting import split_rows
from sprout_hf.data.transforms import transform_rows
from sprout_hf.hub.llama import stock_tokenizer
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.tasks.serving.folders import export_folder
from sprout_hf.tokenization.rows import Message, Purpose, Row, UnusableRecord, message
from sprout_hf.tokenization.sequences import RowTokenizer, Tokens

SIZES = {
    "1.6M": {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4},
    "29M": {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8},
}
GEMMA_3_270M = {"vocab_size": 262_144, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
GEMMA_3_270M |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
CONTEXT = 512


def training_rows(
    name: str | Path, purpose: Purpose, options: DataOptions | None = None, limit: int | None = None
) -> list[Row]:
    data = open_data([str(name)], purpose, options or DataOptions())
    return [item.row for item in transform_rows(data, split_rows(data, ["train"], limit))]


class Example(NamedTuple):
    row: Row
    tokens: tuple[Tokens, ...]


class Workload:
    def __init__(self, stories: str, folder: Path) -> None:
        self.stories, self.folder = stories, folder
        texts = [row["text"] for row in training_rows(stories, "text", limit=20_000)]
        self.tokenizer = SproutTokenizer.from_texts(texts, 4096, CONTEXT)
        self.row_tokenizer = RowTokenizer(self.tokenizer, CONTEXT)
        self.examples = []
        for row in training_rows(stories, "supervised", limit=2_000):
            with suppress(UnusableRecord):  # it is too long
                self.examples.append(Example(row, self.row_tokenizer.row(row)))
        for size, settings in SIZES.items():
            torch.manual_seed(0)
            model = SproutForCausalLM(SproutConfig(vocab_size=len(self.tokenizer), **settings))
            model.save_pretrained(self.sprout(size))
            self.tokenizer.save_pretrained(self.sprout(size))
            export_folder(str(self.sprout(size)), self.llama(size), "llama")

    def sprout(self, size: str) -> Path:
        return self.folder / f"sprout-{size}"

    def llama(self, size: str) -> Path:
        return self.folder / f"llama-{size}"

    def gemma(self) -> Path:
        """Random weights in the shape of Gemma 3 270M. The benchmark's tokenizer uses few of its embeddings."""
        torch.manual_seed(0)
        config = AutoConfig.for_model("gemma3_text", eos_token_id=self.tokenizer.eos_token_id, **GEMMA_3_270M)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder := self.folder / "gemma")
        stock_tokenizer(self.tokenizer).save_pretrained(folder)
        return folder

    def conversations(self, count: int) -> Path:
        rows = ({key: example.row[key] for key in ("prompt", "completion")} for example in self.examples)
        return self._write("conversations", rows, count)

    def prompts(self, count: int) -> Path:
        return self._write("prompts", ({"prompt": example.row["prompt"]} for example in self.examples), count)

    def tokens(self, count: int) -> Path:
        sequences = ((e.tokens[0].ids.tolist(), e.tokens[0].weights) for e in self.examples)
        rows = (
            {"ids": ids, "labels": [token if weight else -100 for token, weight in zip(ids, weights, strict=True)]}
            for ids, weights in sequences
        )
        return self._write("tokens", rows, count)

    def pairs(self, count: int) -> Path:
        """Each story against the next one."""
        rows = (
            {"prompt": one.row["prompt"], "chosen": one.row["completion"], "rejected": other.row["completion"]}
            for one, other in pairwise(self.examples)
            if len(self.row_tokenizer.prompt(one.row["prompt"])) + other.tokens[0].weights.sum() <= CONTEXT
        )
        return self._write("pairs", rows, count)

    def messages(self, count: int) -> Path:
        """Short prompts, all different."""
        with (Path(__file__).parents[1] / "examples/guest-messages.csv").open(encoding="utf-8") as file:
            texts = cycle([row["Message"] for row in csv.DictReader(file)])
        rows = ({"prompt": f"{text} ({number // 150})"} for number, text in enumerate(texts))
        return self._write("messages", rows, count)

    def under_system_prompts(self, count: int, shared: bool) -> Path:
        """Rows of about 400 tokens, nine tenths of them a system prompt."""
        stories = (example.row["completion"][0]["content"] for example in self.examples)
        tokenizer = load_tokenizer(nano_path())
        ids = iter(tokenizer.encode(" ".join(islice(stories, 4 * count)), verbose=False))

        def turn(role: str, tokens: int) -> Message:
            return message(role, tokenizer.decode(list(islice(ids, tokens))).strip())

        system = turn("system", 360)
        rows = (
            {
                "prompt": [system if shared else turn("system", 360), turn("user", 16)],
                "completion": [turn("assistant", 16)],
            }
            for _ in range(count)
        )
        return self._write(f"{'shared' if shared else 'own'}-system-prompts", rows, count)

    def _write(self, kind: str, rows: Iterable[dict], count: int) -> Path:
        lines = [json.dumps(row) + "\n" for row in islice(rows, count)]
        if len(lines) < count:
            raise SystemExit(f"{self.stories} gives {len(lines)} {kind}, and the benchmark needs {count}")
        path = self.folder / f"{kind}-{count}.jsonl"
        path.write_text("".join(lines))
        return path
