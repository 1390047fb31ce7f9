"""Answer each `prompt` of a file greedily. Loading the model counts, and the imports do not."""

import argparse
import json
from pathlib import Path

from transformers import pipeline

from sprout_hf.cli import main as sprout


def with_pipeline(model: str, data: Path, tokens: int, batch_size: int) -> list[str]:
    writer = pipeline("text-generation", model, dtype="float32", device="cpu")
    writer.tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in data.read_text().splitlines()]
    outputs = writer(chats, batch_size=batch_size, do_sample=False, max_new_tokens=tokens)
    return [output[0]["generated_text"][-1]["content"].strip() for output in outputs]


def with_command(model: str, data: Path, tokens: int, out: Path) -> list[str]:
    sprout(["predict", model, data, "--max_new_tokens", tokens, "--device", "cpu", "--out", out])
    return [json.loads(line)["prediction"] for line in out.read_text("utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokens", type=int, required=True, help="The most in an answer.")
    parser.add_argument("--pipeline", type=int, metavar="BATCH", help="Use Transformers' pipeline.")
    parser.add_argument("--repeats", type=int, default=1, help="Do the whole job this often, each time as one step.")
    args = parser.parse_args()
    args.out.mkdir()
    (args.out / "run.json").touch()
    for repeat in range(args.repeats):
        if args.pipeline:
            answers = with_pipeline(args.model, args.data, args.tokens, args.pipeline)
        else:
            answers = with_command(args.model, args.data, args.tokens, args.out / f"answers-{repeat}.jsonl")
        with (args.out / "metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps({"tokens": 0, "answers": answers}) + "\n")


if __name__ == "__main__":
    main()
