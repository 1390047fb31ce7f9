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

from sprout_hf.engine import linear
from sprout_hf.engine.batching import sharing_groups
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.tokenization.sequences import IGNORE, TokenSequence


def sequence(*parts, scored_from):
    ids = np.concatenate(parts)
    return TokenSequence.from_tokens(ids, np.arange(len(ids)) >= scored_from)


def family(system=30, answer=12):
    """Two prompts under one system prompt, a repeated row, a row that starts another, and a stranger."""
    draw = np.random.default_rng(0).integers
    start, one, other, a, b, c = (draw(1, 300, size) for size in (system, 9, 14, answer, answer + 5, 3))
    rows = [(start, one, a), (start, other, b), (start, one, b), (start, one, a), (start, one, a, c), (b, one, c)]
    sequences = [sequence(*row, scored_from=len(row[0]) + len(row[1])) for row in rows]
    return [*sequences, sequence(start, one, a, scored_from=system // 2)]  # the same tokens under other labels


def assert_like_each_row_alone(model, sequences):
    def alone(own):
        logits = model(input_ids=torch.from_numpy(own.inputs)[None]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.from_numpy(own.targets), reduction="none")
        return -losses[own.targets != IGNORE]

    results = []
    for scores in (lambda: list(map(alone, sequences)), lambda: target_logprobs(model, sequences)):
        logprobs = torch.cat(scores())
        (logprobs * torch.linspace(-1, 2, len(logprobs))).mean().backward()  # each row has a grad_output of its own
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
    monkeypatch.setattr(linear, "_REUSED_BYTES", 1)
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
any_rows = st.lists(st.builds(sequence, blocks, scored_from=st.sampled_from([1, 5])), min_size=1, max_size=7)


@settings(max_examples=25, deadline=None)
@given(any_rows)
def test_any_tree(sequences):
    assert_like_each_row_alone(tiny_model(), sequences)


@given(any_rows, st.integers(1, 80), st.sampled_from([1, 2]))
def test_each_row_is_in_one_group(sequences, budget, workers):
    groups = sharing_groups(sequences, budget, workers)
    assert all(groups) and sorted(index for group in groups for index in group) == list(range(len(sequences)))


def test_the_shared_work_is_not_done(monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: False)  # whose operations the counter does not know

    def flops(starts):
        with FlopCounterMode(display=False) as counter:
            rows = [sequence(start, np.full(10, 1 + row), scored_from=91) for row, start in enumerate(starts)]
            torch.cat(target_logprobs(tiny_model(), rows)).sum().backward()
        return counter.get_total_flops()

    starts = np.random.default_rng(0).integers(1, 300, (16, 90))
    assert flops(starts[[0] * 16]) < flops(starts) / 3


@pytest.mark.parametrize("change", ["activation", "scale", "norm"])
def test_what_was_replaced_after_loading_is_used(change):
    model = build("qwen3")
    layer = model.model.layers[0]
    if change == "activation":
        layer.mlp.act_fn = torch.nn.ReLU()
    elif change == "scale":
        layer.self_attn.scaling = 2.0
    else:
        layer.self_attn.q_norm = torch.nn.Identity()
    assert_like_each_row_alone(model, family())
