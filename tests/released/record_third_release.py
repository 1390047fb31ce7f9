"""Write `third-release.tar.xz`: what users of commit fcc738f have on disk, and what that release made of it.

    git worktree add ../v3 fcc738f && pip install --no-deps --target ../v3-site ../v3
    cd tests/released && PYTHONPATH=../../../v3-site python record_third_release.py third-release.tar.xz ../../../v3

All data is the embedded, model-written sample, or is made here by a program.
"""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from importlib.resources import files
from pathlib import Path

import torch

# Importing this also makes the release store the name of a local base in a form that holds anywhere.
from record_second_release import BASE, SIZE, STEPS, anonymous, finished, sprout, write_data, write_jsonl

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient
from sprout_hf.loading.models import load_model

LABELS = "--columns prompt=Message,completion=Team"
# Each is paused after step 3, and today's rules give it the same rows.
SAME_ROWS = {
    "labels": f"sft {BASE} log.csv {LABELS} --exclude known.jsonl --system Sort.",
    "fields": f"sft {BASE} rooms.csv --columns prompt=Wing+Message,completion=Team+Wing --use_peft --lora_r 2",
    "calls": f"sft {BASE} calls.jsonl --tools tools.json",
    "taught": f"sft {BASE} log.csv taught.csv corrections.jsonl {LABELS}",
    "chats": f"sft {BASE} chats.jsonl --validation known.jsonl --packing --max_length 64",
    "prepared": f"sft {BASE} prepared",
    "weighted": f"sft {BASE} stories.txt --optim muon --word_weight 8 --draws 2 --replay_dataset chats.jsonl",
    "pretrain": f"pretrain {STEPS} {SIZE} --dataset_name stories.txt",
    "dpo": f"dpo {BASE} pairs.jsonl --use_peft --lora_r 2",
    "orpo": f"orpo {BASE} pairs.jsonl",
    "kto": f"kto {BASE} thumbs.jsonl",
    "grpo": f"grpo {BASE} prompts.jsonl --num_generations 2 --num_generations_eval 2 --num_iterations 2 "
    "--max_completion_length 12 --reward length.py:reward --validation_fraction 0.02",
}
# Today, the 1.0 that pandas writes for a whole number is read as 1.
OTHER_ROWS = {
    "float-answers": f"sft {BASE} rooms.csv --columns prompt=Message,completion=Floor",
    "float-prompts": f"sft {BASE} rooms.csv --columns prompt=Floor+Message,completion=Team",
}


def write_more_data(checkout):
    rooms = [f"{('east', 'west')[n % 2]},{n % 3}.0,Note {n},{'abc'[n % 3]}" for n in range(60)]
    Path("rooms.csv").write_text("\n".join(["Wing,Floor,Message,Team", *rooms]))
    Path("taught.csv").write_text("\n".join(["Message,prediction", *(f"Note {n},{'ab'[n % 2]}" for n in range(20))]))
    write_jsonl("corrections.jsonl", [{"prompt": "Message 3", "corrected_answer": "c"}])
    Path("tools.json").write_text(json.dumps([{"name": "ring", "parameters": {"n": {"type": "int"}}}]))
    calls = [{"prompt": f"Ring {n}", "completion": {"name": "ring", "arguments": {"n": n}}} for n in range(30)]
    write_jsonl("calls.jsonl", calls)

    # The manual's Python blocks, but for those that need a server or a download.
    Path("manual").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("model_cards/*.md")]:
        blocks = re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text("utf-8"))
        if blocks := [block for block in blocks if not block.startswith(("# Needs", "# Downloads", "# Uses"))]:
            Path("manual", f"{page.stem}.py").write_text("\n".join(blocks), "utf-8")


def record(checkout):
    write_data()
    write_more_data(checkout)
    shutil.copytree(str(files("sprout_hf.recipes")), "recipes", ignore=shutil.ignore_patterns("__*"))
    sprout("prepare stories.txt --out prepared --validation_fraction 0.2 --draws 2")
    finished(f"pretrain {SIZE} --dataset_name stories.txt --max_steps 20 --learning_rate 2e-2 --output_dir pretrained")
    finished("sft --model_name_or_path pretrained --dataset_name chats.jsonl --learning_rate 2e-2 --output_dir base")
    shutil.rmtree("pretrained")
    for name in ("labels", "fields", "calls"):
        finished(f"{SAME_ROWS[name]} --output_dir {name}")
    finished(f"{OTHER_ROWS['float-prompts']} --output_dir floats")
    sprout("export fields exported")

    expected = {"paused": {}, "logits": {}, "predictions": {}}
    for name, line in (SAME_ROWS | OTHER_ROWS).items():
        sprout(f"{line} --output_dir paused/{name} --stop_after 3")
        sprout(f"{line} --output_dir whole")
        log = [json.loads(entry) for entry in Path("whole/metrics.jsonl").read_text().splitlines()]
        held_out = Path("whole/validation.jsonl").read_text() if name in OTHER_ROWS else None
        expected["paused"][name] = {"command": line, "log": log, "held_out": held_out}
        shutil.rmtree("whole")

    client = ServiceClient(root="saved").create_lora_training_client("base", rank=2, seed=0)
    data = [Datum(ModelInput.from_ints(range(20)), {"target_tokens": list(range(1, 21)), "weights": [1.0] * 20})]
    expected["client"] = []
    for step in range(4):
        if step == 2:
            Path(client.save_state("state").result().path).rename("client-state")
        expected["client"].append(client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
        client.optim_step(AdamParams(learning_rate=1e-2)).result()
    shutil.rmtree("saved")

    for name in ("labels", "fields", "exported", "client-state"):
        with torch.no_grad():
            expected["logits"][name] = load_model(name)[0](torch.arange(5, 25)[None]).logits[0, -1, :50].tolist()
    for name in ("labels", "fields", "exported"):
        sprout(f"predict {name} rooms.csv --max_new_tokens 30 --out out.jsonl")
        expected["predictions"][name] = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
        Path("out.jsonl").unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    archive, checkout = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record(checkout)
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(".", filter=anonymous)
