import numpy as np
import pytest
import torch
from helpers import tiny_model
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from sprout_hf import SproutError
from sprout_hf.engine import linear, sampler
from sprout_hf.engine.kv_cache import FusedStep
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


@pytest.mark.parametrize("kind", ["rope", "learned", "llama", "mistral", "qwen2"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_fused_step_gives_the_models_own_probabilities(kind, packed, monkeypatch):
    if kind in ("rope", "learned"):
        model = tiny_model(position_embedding_type=kind)
    else:
        sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "sliding_window": None}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    model, steps, step = get_peft_model(model, LoraConfig(target_modules="all-linear")).eval(), [], FusedStep.__call__
    for name, parameter in model.named_parameters():
        if "norm" in name or "lora_B" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    monkeypatch.setattr(linear, "_PACKED_PARAMETERS", 0 if packed else 10**9)
    monkeypatch.setattr(FusedStep, "__call__", lambda *arguments: steps.append(1) or step(*arguments))
    prompts = [[1, 2, 7], [3]]
    for prompt, own in zip(prompts, sample(model, prompts, [0, 1], Sampling(max_new_tokens=12), ()), strict=True):
        logprobs = model(torch.tensor([prompt + own.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert own.logprobs == pytest.approx(logprobs[range(12), own.tokens].tolist(), abs=1e-4)
    assert len(steps) == 11


def test_long_rope_equals_stock_generate_around_its_boundary():
    torch.manual_seed(0)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phi3", rope_parameters=rope, **sizes, **lengths))
    prompts = [list(range(1, length)) for length in range(8, 22)]
    written = sample(model.eval(), prompts, [0] * len(prompts), Sampling(temperature=0, max_new_tokens=8), ())
    for prompt, completion in zip(prompts, written, strict=True):
        stock = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)
        assert completion.tokens == stock[0, len(prompt) :].tolist()
