"""Train on public tasks with the default command, and give score, minutes and memory beside the baselines."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from sprout_hf.data.opening import open_data
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.reading import stated_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.scoring.answers import SCORE_NAMES
from sprout_hf.tasks.scoring.intervals import format_estimate, proportion
from sprout_hf.utils.display import markdown_table

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {  # the columns, and the scores to show
    "banking77": ("prompt=text,completion=category", ["accuracy"]),
    "restaurants8k": (None, ["field_f1", "json_equal"]),
    "snips-tools": (None, ["right_tool", "argument_f1", "calls_equal"]),
    "crossner-ai": (None, ["field_f1", "json_equal"]),
    "hotel-tags": ("prompt=message,completion=tags", ["tag_f1", "macro_f1", "tags_equal"]),
    "disfl-qa": ("prompt=spoken,completion=clean", ["edit_f1", "exact_match"]),
    "scitldr": ("prompt=abstract,completion=summary", ["rouge1"]),
}


def sprout(*words: object) -> tuple[float, float]:
    """Run a command, and return its minutes and its peak memory in GB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "sprout_hf", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"sprout {words[0]} failed")
    return (time.perf_counter() - started) / 60, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class EmbeddingClassifier:
    """Logistic regression on a sentence's mean embedding."""

    def __init__(self, texts: list[str], labels: list[str]) -> None:
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
        self.classifier = LogisticRegression(C=100, max_iter=1000).fit(self.embed(texts), labels)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        summed = (self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    def __call__(self, texts: list[str]) -> list[str]:
        return self.classifier.predict(self.embed(texts)).tolist()


def rows_of(file: Path, columns: str | None) -> list[dict]:
    options = DataOptions(columns=columns, validation_fraction=0)
    data = open_data([str(file)], "supervised", options)
    return [item.row for item in stated_rows(data, StatedTask(options), ["train"])]


def texts_and_labels(file: Path, columns: str | None = None) -> tuple[list[str], list[str]]:
    rows = rows_of(file, columns)
    return [row["prompt"][-1]["content"] for row in rows], list(map(reference_of, rows))


def measure(name: str, args: argparse.Namespace, flags: list[str]) -> list[list[str]]:
    (columns, shown), run = TASKS[name], args.out / name
    train, test = (next((args.data / name).glob(f"{split}.*")) for split in ("train", "test"))
    flags = [*(["--columns", columns] if columns else []), *flags]
    minutes, memory = sprout(
        "sft", "--model_name_or_path", args.model, "--dataset_name", train, "--output_dir", run, *flags
    )
    sprout("evaluate", run, "--prompts", test, "--out", run / "report.json")
    report = json.loads((run / "report.json").read_text())
    baselines = report["baselines"]
    if shown == ["accuracy"]:  # fitted to the same rows as the model
        classifier = EmbeddingClassifier(*texts_and_labels(run / "training-sample.jsonl"))
        texts, labels = texts_and_labels(test, columns)
        right = [own == label for own, label in zip(classifier(texts), labels, strict=True)]
        baselines = [{"name": "all-MiniLM-L6-v2 classifier", "scores": {"accuracy": proportion(right)}}, *baselines]
    return [
        [
            name,
            f"{SCORE_NAMES[score]} {format_estimate(report['models'][0]['scores'][score], '{:.1%}')}",
            ", ".join(f"{own['name']} {own['scores'][score]['value']:.1%}" for own in baselines),
            f"{minutes:.1f}",
            f"{memory:.1f}",
        ]
        for score in shown
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Any other flag goes to `sprout sft`.", allow_abbrev=False)
    parser.add_argument("data", type=Path, help="A folder with a subfolder for each task, which holds train and test.")
    parser.add_argument("out", type=Path, help="A new folder for the runs.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, flags = parser.parse_known_args()
    lines = [line for name in args.tasks for line in measure(name, args, flags)]
    print(markdown_table([["task", "score", "baselines", "minutes", "GB"], *lines]))


if __name__ == "__main__":
    main()
