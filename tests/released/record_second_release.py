"""Write `second-release.tar.xz`: what users of commit e07377f have on disk, and what that release made of it.

    git worktree add ../v2 e07377f && pip install --no-deps --target ../v2-site ../v2
    PYTHONPATH=../v2-site python tests/released/record_second_release.py tests/released/second-release.tar.xz

All data is the embedded, model-written sample, or is made here by a program.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from importlib.resources import files
from pathlib import Path

import openpyxl
import torch

import sprout_hf.loading.names

# The release stores a local base by its absolute path. Through this, it stores one that holds anywhere.
_locate = sprout_hf.loading.names.locate
sprout_hf.loading.names.locate = lambda name: name if name in ("base", "unstopping") else _locate(name)

from sprout_hf.assets import SAMPLE_PAIRS, SAMPLE_PROMPTS, SAMPLE_STORIES  # noqa: E402
from sprout_hf.cli import main  # noqa: E402
from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient  # noqa: E402
from sprout_hf.loading.models import load_model  # noqa: E402

SIZE = "--vocab_size 400 --hidden_size 8 --intermediate_size 16 --num_hidden_layers 2 --num_attention_heads 2"
STEPS = "--use_cpu --resume --learning_rate 1e-2 --eval_steps 4 --logging_steps 2 --max_steps 7"
BASE = f"{STEPS} --per_device_train_batch_size 4 --model_name_or_path base --dataset_name"
# Each is paused after step 3, and rests on a default that has changed since, or on a path of its own.
PAUSED = {
    "repeats": f"sft {BASE} log.csv --columns prompt=Message,completion=Team --exclude known.jsonl",
    "last-answers": f"sft {BASE} chats.jsonl",
    "text-and-label": f"sft {BASE} labelled.csv",
    "lone-text": f"sft {BASE} notes.txt --draws 8",
    "workbook": f"sft {BASE} codes.xlsx --lora_r 3",
    "late-shape": f"sft {BASE} mixed.jsonl --packing --max_length 64",
    "weighted": f"sft {BASE} stories.txt --gradient_accumulation_steps 2 --optim muon --word_weight 8 --draws 2 "
    "--replay_dataset chats.jsonl",
    "unstopping": f"sft {BASE} chats.jsonl --model_name_or_path unstopping --use_peft --lora_r 2 --lora_dropout 0.2 "
    "--lora_target_modules q_proj absent_proj",
    "pretrain": f"pretrain {STEPS} {SIZE} --dataset_name stories.txt",
    "dpo": f"dpo {BASE} pairs.jsonl --use_peft --lora_r 2 --loss_type ipo sft --loss_weights 0.1 1",
    "orpo": f"orpo {BASE} pairs.jsonl",
    "kto": f"kto {BASE} thumbs.jsonl",
    "grpo": f"grpo {BASE} prompts.jsonl --num_generations 2 --num_generations_eval 2 --num_iterations 2 "
    "--max_completion_length 12 --reward length.py:reward --validation_fraction 0.02",
}
ROUNDS = (
    "rounds --model_name_or_path base --prompts prepared --rounds 1 --num_prompts 12 --num_samples 6 --use_cpu "
    "--resume --num_eval_prompts 3 --reward length.py:reward --max_new_tokens 200 --per_device_train_batch_size 1"
)


def sprout(line):
    main(line.split())


def finished(line):
    """Of a run, only its final files."""
    sprout(line)
    for checkpoint in Path(line.split()[-1]).glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data():
    for source, name in (
        (SAMPLE_STORIES, "stories.txt"),
        (SAMPLE_PAIRS, "pairs.jsonl"),
        (SAMPLE_PROMPTS, "prompts.jsonl"),
    ):
        shutil.copy(source, name)
    log = [f"Message {n % 25},{'ab'[n % 25 % 2] if n % 7 else 'c'}" for n in range(100)]
    Path("log.csv").write_text("\n".join(["Message,Team", *log, '"Urgent" it leaks,a']))
    write_jsonl("known.jsonl", [{"prompt": "Message 2", "completion": "a"}])
    Path("labelled.csv").write_text("\n".join(["text,label", *(f"The cat sat {n} times.,{n % 2}" for n in range(30))]))
    Path("notes.txt").write_text("__label__sad The soup was cold.\n__label__glad Lovely view from the room.\n")
    turns = [
        [{"role": ("user", "assistant")[i % 2], "content": f"Turn {i} of {n}."} for i in range(4)] for n in range(30)
    ]
    write_jsonl("chats.jsonl", [{"messages": messages} for messages in turns])
    late = [{"messages": turns[0]}] * 500
    write_jsonl("mixed.jsonl", [*({"prompt": f"Say {n}.", "completion": str(n)} for n in range(200)), *late])
    write_jsonl("thumbs.jsonl", [{"prompt": f"Say {n}.", "completion": str(n), "label": n % 4 == 0} for n in range(40)])
    Path("length.py").write_text("def reward(completion_ids):\n    return list(map(len, completion_ids))\n")
    book = openpyxl.Workbook()
    for row in [("prompt", "completion"), *((f"Code {n}?", n) for n in range(30))]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 2).number_format = "00000"
    book.save("codes.xlsx")


def record():
    write_data()
    shutil.copytree(str(files("sprout_hf.recipes")), "recipes", ignore=shutil.ignore_patterns("__*"))
    sprout("prepare stories.txt --out prepared --validation_fraction 0.2 --draws 2")
    finished(f"pretrain {SIZE} --dataset_name stories.txt --max_steps 20 --learning_rate 2e-2 --output_dir pretrained")
    finished("sft --model_name_or_path pretrained --dataset_name chats.jsonl --learning_rate 2e-2 --output_dir base")
    shutil.rmtree("pretrained")
    shutil.copytree("base", "unstopping")
    separator = load_model("base")[1].convert_tokens_to_ids("<|endoftext|>")
    Path("unstopping/generation_config.json").write_text(json.dumps({"eos_token_id": separator}))
    finished(f"{PAUSED['repeats']} --use_peft --lora_r 2 --output_dir labeller")
    finished("sft --use_peft --lora_r 1 --max_steps 2 --learning_rate 1e-2 --output_dir nano-adapter")

    expected = {"paused": {}, "logits": {}}
    for name, line in PAUSED.items():
        sprout(f"{line} --output_dir paused/{name} --stop_after 3")
        sprout(f"{line} --output_dir whole")
        log = [json.loads(entry) for entry in Path("whole/metrics.jsonl").read_text().splitlines()]
        expected["paused"][name] = {"command": line, "log": log, "run": json.loads(Path("whole/run.json").read_text())}
        shutil.rmtree("whole")
    sprout(f"{ROUNDS} --output_dir paused-rounds --stop_after 1")
    sprout(f"{ROUNDS} --output_dir whole")
    expected["rounds"] = {"command": ROUNDS, "report": json.loads(Path("whole/report.json").read_text())}
    shutil.rmtree("whole")

    client = ServiceClient(root="saved").create_lora_training_client("base", rank=2, seed=0)
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    expected["client"] = []
    for step in range(5):
        if step == 2:
            Path(client.save_state("state").result().path).rename("client-state")
        expected["client"].append(client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
        client.optim_step(AdamParams(learning_rate=1e-2)).result()
    shutil.rmtree("saved")

    for name in ("base", "labeller", "nano-adapter", "client-state"):
        with torch.no_grad():
            expected["logits"][name] = load_model(name)[0](torch.arange(5, 25)[None]).logits[0, -1, :50].tolist()
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record()
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(".", filter=anonymous)
