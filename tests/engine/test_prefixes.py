"""A prefix that rows share is computed once, and gives what the model gives for each row alone."""

import numpy as np
import pytest
import torch
from architectures import build, every_kind
from helpers import gradients, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from sprout_hf.data.encoding import IGNORE, Document
from sprout_hf.engine import head, matmul
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.engine.grouping import sharing_groups


def document(*parts, scored_from):
    ids = np.concatenate(parts)
    return Document.from_tokens(ids, np.arange(len(ids)) >= scored_from)


def family(system=30, answer=12):
    """Two prompts under one system prompt, a repeated row, a row that starts another, and a stranger."""
    draw = np.random.default_rng(0).integers
    start, one, other, a, b, c = (draw(1, 300, size) for size in (system, 9, 14, answer, answer + 5, 3))
    rows = [(start, one, a), (start, other, b), (start, one, b), (start, one, a), (start, one, a, c), (b, one, c)]
    documents = [document(*row, scored_from=len(row[0]) + len(row[1])) for row in rows]
    return [*documents, document(start, one, a, scored_from=system // 2)]  # the same tokens under other labels


def assert_like_each_row_alone(model, documents):
    def alone(own):
        logits = model(input_ids=torch.from_numpy(own.inputs)[None]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.from_numpy(own.targets), reduction="none")
        return -losses[own.targets != IGNORE]

    results = []
    for scores in (lambda: list(map(alone, documents)), lambda: target_logprobs(model, documents)):
        logprobs = torch.cat(scores())
        (logprobs * torch.linspace(-1, 2, len(logprobs))).mean().backward()  # each row has slopes of its own
        results.append((logprobs, gradients(model)))
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


@every_kind
def test_every_architecture(kind):
    assert_like_each_row_alone(build(kind), family())


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"use_rslora": True}, {"target_modules": ["k_proj"]}])
def test_adapters(variant):
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | variant)
    assert_like_each_row_alone(get_peft_model(build("qwen2"), config), family())


def test_a_frozen_head_in_pieces(monkeypatch):
    monkeypatch.setattr(head, "_REUSED_BYTES", 1)
    model = tiny_model()
    model.lm_head.requires_grad_(False)
    assert_like_each_row_alone(model, family(answer=90))


def test_rows_so_long_that_the_attention_is_computed_again():
    assert_like_each_row_alone(build("llama"), family(system=500, answer=130))


def test_activation_checkpointing():
    model = build("llama").train()
    model.activation_checkpointing_enable()
    assert_like_each_row_alone(model, family())


def test_a_users_hook_still_runs():
    model = build("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 3 * output)
    assert_like_each_row_alone(model, family())


blocks = st.lists(st.integers(1, 3), min_size=1, max_size=4).map(lambda tokens: np.repeat(tokens, 6))
any_rows = st.lists(st.builds(document, blocks, scored_from=st.sampled_from([1, 5])), min_size=1, max_size=7)


@settings(max_examples=25, deadline=None)
@given(any_rows)
def test_any_tree(documents):
    assert_like_each_row_alone(tiny_model(), documents)


@given(any_rows, st.integers(1, 80), st.sampled_from([1, 2]))
def test_each_row_is_in_one_group(documents, budget, lanes):
    groups = sharing_groups(documents, budget, lanes)
    assert all(groups) and sorted(index for group in groups for index in group) == list(range(len(documents)))


def test_the_shared_work_is_not_done(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)  # whose operations the counter does not know

    def flops(starts):
        with FlopCounterMode(display=False) as counter:
            rows = [document(start, np.full(10, 1 + row), scored_from=91) for row, start in enumerate(starts)]
            torch.cat(target_logprobs(tiny_model(), rows)).sum().backward()
        return counter.get_total_flops()

    starts = np.random.default_rng(0).integers(1, 300, (16, 90))
    assert flops(starts[[0] * 16]) < flops(starts) / 3
