import numpy as np
import pytest
import torch
from architectures import build, every_kind
from helpers import tiny_model
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from sprout_hf import SproutError
from sprout_hf.engine import kv_cache, linear, projections
from sprout_hf.engine.sampler import Processor, Sampling, sample


def test_a_story_does_not_depend_on_its_batch():
    model, prompts, stops = tiny_model(), [list(range(1, n)) for n in (3, 30, 9, 3, 17)], set(range(20))

    def tokens(rows, size=None):
        return [c.tokens for c in sample(model, [prompts[row] for row in rows], rows, Sampling(batch_size=size), stops)]

    together = tokens(range(5))
    assert together == [tokens([row])[0] for row in range(5)] and together[0] != together[3]
    assert tokens(range(5), size=2) == together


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


@pytest.mark.parametrize("unpadded", [True, False])
def test_tokens_whose_logits_tie_in_bfloat16_are_told_apart(unpadded, monkeypatch):
    model, prompt = tiny_model(tie_word_embeddings=False).bfloat16(), torch.tensor([[1, 2, 3]])
    hidden, weight = model.model(prompt).last_hidden_state[0, -1].detach(), model.lm_head.weight.data
    weight[7] = weight[9] = hidden.sign()
    weight[7, hidden.abs().argsort()[2]] *= 0.99
    rounded, exact = model(prompt).logits[0, -1], weight.double() @ hidden.double()
    assert rounded[7] == rounded[9] and exact.argmax() == 9
    if not unpadded:
        monkeypatch.setattr("sprout_hf.engine.kv_cache.enable_unpadded", lambda model: False)
    assert sample(model, prompt.tolist(), [0], Sampling(0, max_new_tokens=1), [])[0].tokens == [9]


def test_a_start_that_all_prompts_share_is_read_once():
    model, read = tiny_model(), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))
    sample(model, [[*range(50), own, own] for own in range(8)], range(8), Sampling(max_new_tokens=1), ())
    assert sum(read) == 50 + 8 * 2


class EveryFifthIsFree(Processor):
    """Forces the tokens 1, 2, 3 and 4 after each free one. With `ahead`, it also says so in advance."""

    def __init__(self, ahead):
        self.ahead = ahead

    def __call__(self, tokens, scores):
        if len(tokens) % 5:
            scores[len(tokens) % 5] += 1000

    def forced_tokens(self, tokens):
        return list(range(len(tokens) % 5 or 5, 5)) if self.ahead else []


@every_kind
def test_an_adapters_probabilities_are_its_own_with_forced_tokens_and_a_prompt_in_pieces(kind, threads, monkeypatch):
    monkeypatch.setattr(kv_cache, "micro_batch_tokens", lambda model: 12)
    model = get_peft_model(build(kind), LoraConfig(target_modules="all-linear")).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "lora_B" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    prompts = [[*range(20, 50), *rest] for rest in ([1, 2, 7], [3], range(60, 90), [3], [4, 5])]
    results = []
    for ahead in (True, False):
        guides = [EveryFifthIsFree(ahead) if row % 2 == 0 else None for row in range(5)]
        results.append(sample(model, prompts, range(5), Sampling(max_new_tokens=13, batch_size=4), (), guides=guides))
    for prompt, own, token_by_token in zip(prompts, *results, strict=True):
        logprobs = model(torch.tensor([prompt + own.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert own.logprobs == pytest.approx(logprobs[range(13), own.tokens].tolist(), abs=1e-4)
        assert own.tokens == token_by_token.tokens


@every_kind
@pytest.mark.parametrize("library", ["MKL", "MKL on AMD", "oneDNN"])
def test_each_form_of_the_matmuls_gives_the_models_own_probabilities(kind, library, threads, monkeypatch):
    monkeypatch.setattr(projections, "uses_mkl_on_amd", lambda: library == "MKL on AMD")
    monkeypatch.setattr(linear, "prefers_onednn", lambda: library == "oneDNN" and torch.backends.mkldnn.is_available())
    model = build(kind).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    prompts = [[*range(20, 50), *rest] for rest in ([1, 2, 7], [3], range(60, 90))]
    for prompt, own in zip(prompts, sample(model, prompts, range(3), Sampling(max_new_tokens=5), ()), strict=True):
        logprobs = model(torch.tensor([prompt + own.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert own.logprobs == pytest.approx(logprobs[range(5), own.tokens].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("lengths", "sizes"), [([90, 50, 20, 20], [1, 3]), ([70, 60], [1, 1]), ([200, 9], [2]), ([30, 30], [2])]
)
def test_the_workers_divide_a_pass_only_into_large_and_even_shares(lengths, sizes):
    decoder = kv_cache.UnpaddedDecoder(kv_cache.prepare(tiny_model()), [], 300, None)
    decoder.workers = 2
    assert list(map(len, decoder._shares([[1] * length for length in lengths]))) == sizes


@pytest.mark.parametrize(("short", "batches"), [(64, [1, 64]), (15, [16])])
def test_many_short_prompts_are_not_padded_to_a_very_long_one(short, batches, monkeypatch):
    model, shapes = tiny_model(max_position_embeddings=256), []
    monkeypatch.setattr(kv_cache, "enable_unpadded", lambda model: False)
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: shapes.append(len(output)))
    prompts = [*([1, own] for own in range(short)), [2] * 200]
    found = sample(model, prompts, range(len(prompts)), Sampling(0, max_new_tokens=1), ())
    assert shapes == batches
    assert [own.tokens[0] for own in found] == [model(torch.tensor([ids])).logits[0, -1].argmax() for ids in prompts]


def test_forced_tokens_are_read_in_one_pass_and_a_finished_row_makes_room():
    model, passes = tiny_model(), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: passes.append(len(output)))
    sample(model, [[9]], [0], Sampling(max_new_tokens=11), (), guides=[EveryFifthIsFree(True)])
    assert passes == [1, 5, 5]
    passes.clear()
    sample(model, [[7], [8], [9]], range(3), Sampling(max_new_tokens=4, batch_size=2), (), lambda row, _: row == 0)
    assert passes == [2, 1, 1, 2, 2, 1]


def test_peft_layer_replication_gives_what_generate_does():
    config = LoraConfig(layer_replication=[(0, 2), (1, 2)], target_modules="all-linear", init_lora_weights=False)
    model, prompt = get_peft_model(build("llama"), config).eval(), [5, 6, 7]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=9, eos_token_id=None, use_cache=False)
    assert sample(model, [prompt], [0], Sampling(0, max_new_tokens=9), ())[0].tokens == expected[0, 3:].tolist()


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
