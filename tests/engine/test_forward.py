from itertools import compress, product

import numpy as np
import pytest
import torch
from architectures import OTHERS, build, every_kind
from helpers import gradients
from hypothesis import given
from hypothesis import strategies as st

from sprout_hf.engine import linear
from sprout_hf.engine.attention import enable_unpadded
from sprout_hf.engine.batching import balanced_groups
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.engine.sampler import Sampling, sample
from sprout_hf.tokenization.sequences import TokenSequence


def rows():
    rng = np.random.default_rng(0)
    return [(rng.integers(1, 300, length), np.arange(length) >= start) for length, start in ((40, 9), (2, 1), (23, 20))]


@every_kind
def test_unpadded_equals_the_models_own_padded_loss_and_gradient(kind):
    model, ids, labels = build(kind), torch.zeros(3, 40, dtype=torch.long), torch.full((3, 40), -100)
    for index, (tokens, scored) in enumerate(rows()):
        ids[index, : len(tokens)] = torch.tensor(tokens)
        labels[index, : len(tokens)] = torch.tensor(np.where(scored, tokens, -100))
    padded = model(ids, attention_mask=ids != 0, labels=labels).loss
    padded.backward()
    expected = gradients(model)

    loss = -torch.cat(target_logprobs(model, [TokenSequence.from_tokens(*row) for row in rows()])).mean()
    loss.backward()
    assert enable_unpadded(model) == (kind not in OTHERS)
    torch.testing.assert_close(loss, padded)
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model(ids, attention_mask=ids != 0, labels=labels).loss, padded)


@every_kind
@pytest.mark.parametrize("shared", [0, 20])
def test_greedy_sampling_equals_generate_and_its_logprobs_the_trainers(kind, shared):
    model, prompts = build(kind), [[*range(1, shared + 1), *tokens.tolist()] for tokens, _ in rows()] * 2
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=14, eos_token_id=None)[0, len(p) :].tolist() for p in prompts
    ]
    stop = expected[1][5]  # so that rows leave the batch at different times
    completions = sample(model, prompts, range(6), Sampling(temperature=0, max_new_tokens=14), {stop})
    for prompt, tokens, completion in zip(prompts, expected, completions, strict=True):
        assert completion.stopped == (stop in tokens)
        assert completion.tokens == (tokens[: tokens.index(stop) + 1] if stop in tokens else tokens)
        whole = prompt + completion.tokens
        (trained,) = target_logprobs(model, [TokenSequence.from_tokens(whole, np.arange(len(whole)) >= len(prompt))])
        assert completion.logprobs == pytest.approx(trained.tolist(), abs=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("variant", ["whole", "frozen", "checkpointed"])
def test_onednns_matmul_equals_the_default_one(monkeypatch, variant):
    model, sequences = (
        build("qwen2").train(),
        [TokenSequence.from_tokens(*row) for row in rows()],
    )  # some layers have a bias
    model.model.layers[1].requires_grad_(variant != "frozen")
    if variant == "checkpointed":
        model.activation_checkpointing_enable()
    calls, results, real = [], [], linear.onednn_linear
    monkeypatch.setattr(linear, "onednn_linear", lambda *operands: calls.append(1) or real(*operands))
    for preferred in (False, True):
        monkeypatch.setattr(linear, "prefers_onednn", lambda preferred=preferred: preferred)
        logprobs = torch.cat(target_logprobs(model, sequences))
        logprobs.mean().backward()
        results.append((logprobs, gradients(model)))
        assert bool(calls) == (preferred and variant != "checkpointed")
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@given(st.lists(st.integers(1, 500), min_size=2, max_size=9))
def test_two_workers_get_nearly_the_best_split_that_there_is(sizes):
    groups = balanced_groups(sizes, sum(sizes), multiple=2)
    shares = (sum(compress(sizes, picks)) for picks in product((0, 1), repeat=len(sizes)))
    best = min(max(share, sum(sizes) - share) for share in shares)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    assert max(sum(sizes[index] for index in group) for group in groups) <= best * 7 / 6  # Graham's bound
