import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback

from sprout_hf import SproutConfig, SproutForCausalLM
from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.cli import main
from sprout_hf.engine.families import NEWEST_TESTED, installed_version
from sprout_hf.training import DataArguments, ModelArguments
from sprout_hf.training.assembly import build_trainer
from sprout_hf.training.methods import recipe_settings

ROOT = Path(__file__).parent.parent
ACCELERATE = str(Path(sys.executable).with_name("accelerate"))
STORIES = [story.strip() for story in SAMPLE_STORIES.read_text().split("<|endoftext|>") if story.strip()]
AWKWARD = "Beep  boop! I'LL pay 12345 for a café…\n\n 🐱 wait...!!!\nnext  "
KINDS = {"cat": "animal", "rose": "plant", "dog": "animal", "box": "=thing"}
WITHOUT_PACKAGE = "import sys; sys.modules['sprout_hf'] = None\n"  # makes every import of it fail
OLDER_TRL = installed_version("trl") < NEWEST_TESTED["trl"]  # under `make test-oldest`
needs_newest_trl = pytest.mark.skipif(OLDER_TRL, reason="an older TRL itself lacks this, or does it in another way")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, signals or fork")


def tiny_model(vocab_size=300, seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights, so that every token's logits depend plainly on its context.
    sizes |= {"max_position_embeddings": 256, "initializer_range": 0.15}
    return SproutForCausalLM(SproutConfig(vocab_size=vocab_size, **sizes | config)).eval()


def argv(*words, **flags):
    values = {flag: value if isinstance(value, list) else [value] for flag, value in flags.items()}
    pairs = [[f"--{flag}", *([] if value[0] is True else value)] for flag, value in values.items()]
    return [str(word) for word in (*words, *(word for pair in pairs for word in pair))]


def sprout(*words, **flags):
    main(argv(*words, **flags))


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def uneven_rows(count=8):
    """Answers from one word to most of a story."""
    return [
        {"prompt": f"Tell me story {i}.", "completion": " ".join(STORIES[i % 30].split()[9:][: 1 + (i * 37) % 70])}
        for i in range(count)
    ]


def uneven_pairs(count=8):
    rows = uneven_rows(count + 1)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": rows[i + 1]["completion"]}
        for i, row in enumerate(rows[:-1])
    ]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path).resolve()


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line]


def trainer_for(method, model, rows, model_settings=None, data_settings=None, **settings):
    cls = recipe_settings(method)[-1]
    model_args = ModelArguments(str(model), **model_settings or {})
    data_args = DataArguments(**{"validation_fraction": 0} | (data_settings or {}))
    return build_trainer(model_args, data_args, cls(use_cpu=True, **settings), rows=rows)


def chat_rows(rows):
    """Rows of strings, in TRL's conversational form."""
    return Dataset.from_list([{k: [(user if k == "prompt" else assistant)(v)] for k, v in row.items()} for row in rows])


class Gradients(TrainerCallback):
    """Each update's gradients."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


def trained(trainer):
    """The log, without its timings, and the gradients of `trainer.train()`."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    timings = ("runtime", "per_second", "preparation_time")
    log = [{k: v for k, v in line.items() if not k.endswith(timings)} for line in trainer.state.log_history]
    assert gradients.steps and all(any(own.any() for own in step.values()) for step in gradients.steps)
    return log, gradients.steps


def assert_same_training(ours, stock, but=()):
    logs = ([{k: v for k, v in line.items() if not k.endswith(but)} for line in run[0]] for run in (ours, stock))
    for line, expected in zip(*logs, strict=True):
        assert line == pytest.approx(expected, rel=3e-4, abs=3e-4)
    for found, expected in zip(ours[1], stock[1], strict=True):
        largest = max(float(own.abs().max()) for own in expected.values())
        torch.testing.assert_close(found, expected, atol=2e-4 * largest, rtol=1e-3)


def on_two_ranks(script, *words):
    if sys.platform != "linux":
        pytest.skip("gloo ranks are tested on Linux")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launch = [ACCELERATE, "launch", "--config_file", ROOT / "recipes/accelerate/cpu_ranks.yaml"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*launch, "--main_process_port", port, script, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def losses(folder):
    """`metrics.jsonl` without its timings."""
    return [
        {k: v for k, v in line.items() if k != "tokens_per_second"}
        for line in read_jsonl(Path(folder, "metrics.jsonl"))
    ]


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    assert found
    return found


def greedy_answer(model, tokenizer, messages, most=20):
    """By Transformers alone."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, max_new_tokens=most)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def answer_logprobs(model, tokenizer, prompt, answer):
    """The plain way, from the format written out: one sequence, every logit, no code of the package's."""
    start = tokenizer.encode(f"<|user|>\n{prompt}<|end|>\n<|assistant|>\n")
    ids = torch.tensor(start + tokenizer.encode(f"{answer}<|end|>"))
    return model(input_ids=ids[None]).logits[0].log_softmax(-1)[:-1].gather(1, ids[1:, None])[len(start) - 1 :, 0]


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(5, 45)[None].to(model.device)).logits.cpu()
