"""`sprout check` passes on a sound set-up, and each of its checks fails on one that is broken on purpose."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import chat_rows, sprout, uneven_pairs, uneven_rows, write_jsonl
from torch.nn.functional import scaled_dot_product_attention
from transformers import GenerationConfig

from sprout_hf.engine import forward
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.training import SproutSFTTrainer


@pytest.fixture
def failures(tiny, capsys):
    def run(model=tiny, recipe="sft"):
        with pytest.raises(SystemExit) as exit:
            sprout("check", recipe, model_name_or_path=model, dataset_name=write_jsonl("a.jsonl", uneven_pairs()))
        assert exit.value.code == 1
        return "\n".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED"))

    return run


@pytest.mark.parametrize("words", ["sft", "dpo --use_peft", "orpo", "sft --use_peft --load_in_8bit"])
def test_a_sound_set_up_passes_and_writes_nothing(tiny, capsys, words):
    data = write_jsonl("a.jsonl", [*uneven_pairs(), {"prompt": "q", "chosen": "\x01" * 999, "rejected": "a"}])
    sprout("check", *words.split(), model_name_or_path=tiny, dataset_name=data, output_dir="out")
    output = capsys.readouterr()
    assert (
        output.out.count("\nok ") == 5 and "<|assistant|>\n[[Today<|end|>]]" in output.out and "Estimate" in output.out
    )
    assert "1 over_context" in output.err and list(Path().iterdir()) == [Path("a.jsonl")]


@pytest.mark.parametrize(
    ("words", "checks"),
    [
        ("--packing", 5),
        ("--dataset_preparation trl", 2),
        ("--completion_only_loss false", 4),
        ("--use_peft --lora_dropout 0.5", 5),
    ],
)
def test_trls_options_can_be_checked(tiny, capsys, words, checks):
    chat_rows(uneven_rows()).to_json("a.jsonl")
    sprout("check", *words.split(), model_name_or_path=tiny, dataset_name="a.jsonl")
    assert capsys.readouterr().out.count("\nok ") == checks


def test_pretraining(capsys):
    sprout("check", "pretrain", hidden_size=16, max_position_embeddings=32)
    assert capsys.readouterr().out.count("\nok ") == 2


def test_a_template_that_ends_answers_with_a_token_that_does_not_stop(tiny, tokenizer, failures, monkeypatch):
    shutil.copytree(tiny, "m")
    template = Path("m/chat_template.jinja")
    template.write_text(template.read_text().replace("{{ content + '<|end|>' }}", "{{ content + '<|user|>' }}"))
    with monkeypatch.context() as patch:
        patch.setattr(ChatFormat, "stop_tokens", [])
        assert "answers end in '<|user|>'" in failures("m", "dpo")
    sprout("dpo", model_name_or_path="m", dataset_name="a.jsonl", output_dir="out", max_steps=1)
    assert tokenizer.convert_tokens_to_ids("<|user|>") in GenerationConfig.from_pretrained("out").eos_token_id


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: replace(t, ids=np.roll(t.ids, 1)), "tokenized differently"),
        (lambda t: replace(t, weights=np.r_[np.float32(0), t.weights[:-1]]), "first token has no label"),
        (lambda t: replace(t, weights=np.r_[t.weights[:-1], np.float32(0)]), "stop token has no label"),
        (lambda t: replace(t, weights=np.ones_like(t.weights)), "prompt has a label"),
    ],
)
def test_wrong_tokens_or_labels(failures, monkeypatch, change, cause):
    real = RowTokenizer._conversation
    monkeypatch.setattr(RowTokenizer, "_conversation", lambda *inputs: list(map(change, real(*inputs))))
    assert cause in failures()


def test_examples_that_see_each_other(failures, monkeypatch):
    def all_in_one(self, layer, query, key, value, scale, window):
        states = (own.transpose(0, 1) for own in (query, key, value))
        return scaled_dot_product_attention(*states, is_causal=True).transpose(0, 1)

    monkeypatch.setattr(forward, "has_stock_layers", lambda model: False)
    monkeypatch.setattr(forward.TreeAttention, "__call__", all_in_one)
    assert "packed examples" in failures()


def test_a_loss_that_is_averaged_in_each_micro_batch(failures, monkeypatch):
    monkeypatch.setattr(SproutSFTTrainer, "loss_terms", lambda trainer, loss, output, part: {"rows": loss})
    assert failures().startswith("FAILED  accumulated gradients")
