import numpy as np
import pytest
import torch
from helpers import tiny_model

from sprout_hf import SproutError
from sprout_hf.engine import caches, matmul, sampler
from sprout_hf.engine.sampler import Sampling, sample


def test_a_story_does_not_depend_on_its_batch(monkeypatch):
    model, prompts, stops = tiny_model(), [list(range(1, n)) for n in (3, 30, 9, 3, 17)], set(range(20))

    def tokens(rows):
        return [c.tokens for c in sample(model, [prompts[row] for row in rows], rows, Sampling(), stops)]

    together = tokens(range(5))
    assert together == [tokens([row])[0] for row in range(5)] and together[0] != together[3]
    monkeypatch.setattr(sampler, "_MAX_ROWS", 2)
    assert tokens(range(5)) == together


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (4, 1), (0, 0.3)])
def test_tokens_are_drawn_with_the_right_probabilities(top_k, top_p):
    model, count = tiny_model(vocab_size=20), 4000
    expected = torch.softmax(model(torch.tensor([[1, 2]])).logits[0, -1].detach() / 0.7, -1).numpy()
    order = np.argsort(-expected)
    expected[order[top_k or np.searchsorted(np.cumsum(expected[order]), top_p) + 1 :]] = 0
    drawn = sample(model, [[1, 2]] * count, range(count), Sampling(0.7, top_k, top_p, 1), [])
    found = np.bincount([completion.tokens[0] for completion in drawn], minlength=20) / count
    assert found == pytest.approx(expected / expected.sum(), abs=0.03) and not found[expected == 0].any()


def test_sampling_stays_inside_the_context():
    model = tiny_model(max_position_embeddings=16)
    assert [len(c.tokens) for c in sample(model, [[1], [1] * 15], [0, 0], Sampling(), [])] == [15, 1]
    with pytest.raises(SproutError, match="16 tokens"):
        sample(model, [[1] * 16], [0], Sampling(), [])


def test_a_start_that_all_prompts_share_is_read_once():
    model, read = tiny_model(), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))
    sample(model, [[*range(50), own, own] for own in range(8)], range(8), Sampling(max_new_tokens=1), ())
    assert sum(read) == 50 + 8 * 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_weights_give_the_same_answers(monkeypatch):
    model, calls, linear, results = tiny_model(), [], matmul.onednn_linear, []
    monkeypatch.setattr(matmul, "onednn_linear", lambda inputs, weight: calls.append(weight) or linear(inputs, weight))
    for packs in (False, True):
        monkeypatch.setattr(caches, "gains_from_packing", lambda model, rows, packs=packs: packs)
        results.append(sample(model, [[1, 2], [3]], [0, 1], Sampling(max_new_tokens=30), ()))
    assert len(set(map(id, calls))) == 2 * 7 + 1 < len(calls)  # each matrix was packed once
    for plain, packed in zip(*results, strict=True):
        assert packed.tokens == plain.tokens and packed.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
