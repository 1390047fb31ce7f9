"""`sprout check` passes on a sound set-up, and each of its checks fails on one that is broken on purpose."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import sprout, uneven_pairs, write_jsonl

from sprout_hf.data.encoding import Encoder
from sprout_hf.engine import forward
from sprout_hf.trainers.batches import Totals
from sprout_hf.training import SproutSFTTrainer


@pytest.fixture
def failures(tiny, capsys):
    def run(model=tiny):
        with pytest.raises(SystemExit) as exit:
            sprout("check", model_name_or_path=model, dataset_name=write_jsonl("a.jsonl", uneven_pairs()))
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


def test_pretraining(capsys):
    sprout("check", "pretrain", hidden_size=16, max_position_embeddings=32)
    assert capsys.readouterr().out.count("\nok ") == 2


def test_a_template_that_ends_answers_with_a_token_that_does_not_stop(tiny, failures):
    shutil.copytree(tiny, "m")
    template = Path("m/chat_template.jinja")
    template.write_text(template.read_text().replace("{{ content + '<|end|>' }}", "{{ content + '<|user|>' }}"))
    assert "answers end in '<|user|>'" in failures("m")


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
    real = Encoder._conversation
    monkeypatch.setattr(Encoder, "_conversation", lambda *inputs: change(real(*inputs)))
    assert cause in failures()


def test_examples_that_see_each_other(failures, monkeypatch):
    real = forward.WithinDocuments
    monkeypatch.setattr(forward, "WithinDocuments", lambda lengths, device: real([sum(lengths)], device))
    assert "packed examples" in failures()


def test_a_loss_that_is_averaged_in_each_micro_batch(failures, monkeypatch):
    real = SproutSFTTrainer.losses
    monkeypatch.setattr(
        SproutSFTTrainer, "losses", lambda t, items, scores, _, split: real(t, items, scores, Totals.of(items), split)
    )
    assert failures().startswith("FAILED  accumulated gradients")
