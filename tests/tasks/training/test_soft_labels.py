"""A classifier's soft labels are distilled into a model of many labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from families import save_family
from helpers import losses, same_weights, sprout, user, write_jsonl
from shop import NAMES, THINGS
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

from sprout_hf.tasks.training import soft_labels
from sprout_hf.tasks.training.soft_labels import classifier_logits, sentence_embeddings

ROWS = [
    {"prompt": f"{name} wants to {verb} the {thing} {when}", "completion": f"{verb}_{thing}"}
    for verb in ("send", "keep")
    for thing in THINGS
    for name in NAMES[:5]
    for when in ("today", "soon")
]
TEXTS, LABELS = [row["prompt"] for row in ROWS], [row["completion"] for row in ROWS]


@pytest.fixture
def flags():
    data = write_jsonl("a.jsonl", ROWS)
    return {"model_name_or_path": save_family("qwen2"), "dataset_name": data, "validation_fraction": 0}


def settings(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


def tf_idf_log_probs(texts):
    features = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True).fit_transform(texts)
    return LogisticRegression(C=100).fit(features, LABELS).predict_log_proba(features)


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])  # the second runs padded, as every model does on a GPU
def test_the_loss_is_that_of_the_formula(flags, family):
    flags["model_name_or_path"] = save_family(family, family)
    sprout("sft", max_steps=1, output_dir="first", **flags)  # a model that has the tokens
    flags |= {"model_name_or_path": "first", "per_device_train_batch_size": len(ROWS), "max_steps": 1}
    sprout("sft", soft_labels=True, output_dir="run", **flags)

    model, tokenizer = AutoModelForCausalLM.from_pretrained("first"), AutoTokenizer.from_pretrained("first")
    ids = [tokenizer.convert_tokens_to_ids(label) for label in sorted(set(LABELS))]
    total = 0
    for text, label, teacher in zip(TEXTS, LABELS, torch.tensor(tf_idf_log_probs(TEXTS)), strict=True):
        prompt = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
        own = tokenizer.convert_tokens_to_ids(label)
        with torch.no_grad():
            choice, end = model(torch.tensor([[*prompt, own]])).logits[0, -2:].softmax(1)
        among = choice[ids] / choice[ids].sum()
        p, q = among.sqrt() / among.sqrt().sum(), (teacher / 2).softmax(0)
        total += -choice[ids].sum().log() - end[tokenizer.eos_token_id].log()
        total += -0.1 * among[ids.index(own)].log() + 0.9 * 4 * (q * (q / p).log()).sum()
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["loss"]
    assert logged == pytest.approx(total.item() / len(ROWS), rel=1e-4)


def test_a_run_on_a_local_model_asks_no_hub_and_resumes_bit_for_bit(flags, capsys):
    flags |= {"use_peft": True, "max_steps": 5}
    sprout("sft", output_dir="whole", **flags)
    assert "a classifier on TF-IDF (--soft_labels false" in capsys.readouterr().err
    for steps in (2, 9):
        sprout("sft", output_dir="pieces", resume=True, stop_after=steps, **flags)
    assert settings("pieces")["soft_labels"] and settings("pieces")["embedding_model"] is None
    assert losses("whole") == losses("pieces") and same_weights("whole", "pieces")


def test_few_labels_or_a_flag_keep_the_plain_loss(flags, refused):
    sprout("sft", output_dir="off", max_steps=1, soft_labels=False, **flags)
    assert "a token each" in refused("sft", soft_labels=True, answer_tokens=False, **flags)
    assert "changes the loss" in refused("sft", soft_labels=True, neftune_noise_alpha=5, **flags)
    flags["dataset_name"] = write_jsonl("b.jsonl", [row | {"completion": row["completion"][:6]} for row in ROWS[::-1]
                                                    if row["completion"].startswith("send")] * 2)  # fmt: skip
    sprout("sft", output_dir="few", max_steps=1, answer_tokens=True, **flags)
    assert not settings("off")["soft_labels"] and not settings("few")["soft_labels"]


def test_an_embedding_does_not_depend_on_its_batch(flags):
    tokenizer = AutoTokenizer.from_pretrained(flags["model_name_or_path"], pad_token="<|im_end|>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).eval()
    model.save_pretrained("encoder")
    tokenizer.save_pretrained("encoder")
    alone = model(torch.tensor([tokenizer.encode("Hi")])).last_hidden_state[0].mean(0).detach()
    assert sentence_embeddings([*TEXTS, "Hi"], "encoder")[-1] == pytest.approx(alone / alone.norm(), abs=1e-5)

    for name in ("encoder", "none"):
        for steps in (1, 9):
            sprout("sft", embedding_model=name, max_steps=2, resume=True, stop_after=steps, output_dir=f"on-{name}",
                   **flags)  # fmt: skip
        assert len(losses(f"on-{name}")) == 2


def test_an_embedding_model_that_cannot_be_loaded_is_one_line(flags, refused):
    assert "--embedding_model none" in refused("sft", embedding_model="nowhere", output_dir="run", **flags)
    assert not Path("run").exists()


def test_embeddings_are_used_only_where_they_group_the_labels_better(monkeypatch):
    noise = np.random.default_rng(0).normal(size=(len(ROWS), 12))
    monkeypatch.setattr(soft_labels, "sentence_embeddings", lambda texts, name: features)
    features, telling = noise, [f"{label} {n}" for n, label in enumerate(LABELS)]
    assert classifier_logits(telling, LABELS, "any") == pytest.approx(tf_idf_log_probs(telling), abs=1e-6)

    features = np.eye(12)[np.unique(LABELS, return_inverse=True)[1]] + 0.01 * noise
    expected = LogisticRegression(C=100).fit(features, LABELS).predict_log_proba(features)
    assert classifier_logits([f"Row {n}" for n in range(len(ROWS))], LABELS, "any") == pytest.approx(expected)
