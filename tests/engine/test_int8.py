"""Answers in int8, held to float32."""

import os

import pytest
import torch
from families import save_family
from helpers import STORIES, python
from torch import nn
from transformers import AutoModelForCausalLM

import sprout_hf
from sprout_hf import SproutError
from sprout_hf.engine.int8 import Int8Linear, has_int8_matmul
from sprout_hf.engine.kv_cache import UnpaddedDecoder, prepare
from sprout_hf.tasks.inference import models, predictor

pytestmark = pytest.mark.skipif(not has_int8_matmul(), reason="needs an x86 CPU")
PROMPTS = [f"Write a short story.\nRandom sentence: {story[:n]}" for story in STORIES[:20] for n in (30, 60, 90)]


def relative_error(found, exact):
    return ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


@torch.no_grad()
def test_fused_layers_are_close_to_float32_in_every_row_despite_an_outlying_channel():
    torch.manual_seed(0)
    layers, inputs = [nn.Linear(128, 48), nn.Linear(128, 80, bias=False)], torch.randn(40, 128)
    inputs[:, 5] *= 50
    inputs *= torch.logspace(-3, 3, 40)[:, None]
    int8 = Int8Linear(layers)
    for found, layer in zip(int8(inputs), layers, strict=True):
        assert relative_error(found, layer(inputs)) < 0.03
    torch.testing.assert_close(int8(inputs[7:8])[1], int8(inputs)[1][7:8])  # a row does not depend on its batch
    assert not int8(torch.zeros(1, 128))[1].any()


@pytest.mark.long
def test_products_do_not_saturate_without_vnni():
    code = """
import torch
from sprout_hf.engine.int8 import Int8Linear
layer, inputs = torch.nn.Linear(64, 64, bias=False).requires_grad_(False), torch.zeros(64, 64)
inputs[:, ::32] = 1  # the rotation makes every value of such a row the largest
layer.weight.copy_(inputs)
print(Int8Linear([layer])(inputs)[0].min().item())"""
    assert float(python(code, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})) == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("family", ["llama 2", "mistral", "qwen2", "qwen3", "gemma3", "smollm3"])
@torch.inference_mode()
def test_each_familys_logits_are_close_to_its_own(family):
    model = AutoModelForCausalLM.from_pretrained(save_family(family, intermediate_size=96, initializer_range=0.05))
    prompts = [list(range(5, 25 + length)) for length in (0, 3, 9)]
    found = UnpaddedDecoder(prepare(model, prompts[0][:8], int8=True), prompts, 100, None).add(prompts)
    exact = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
    assert 1e-4 < relative_error(found, exact) < 0.1


def test_near_ties_are_answered_again_in_float32(monkeypatch, threads):
    def answers(tokens, **settings):
        return sprout_hf.predict("sprout-nano", PROMPTS, max_new_tokens=tokens, progress=False, **settings)

    exact, found = answers(12), answers(12, int8=True)
    assert found.prediction.tolist() == exact.prediction.tolist()
    assert 0 < (found.probability != exact.probability).sum() < len(PROMPTS)  # some rows, and not all, stayed in int8
    exact = answers(40).prediction.tolist()  # these are long enough for rounding to change some, on any processor
    assert answers(40, int8=True).prediction.tolist() == exact
    monkeypatch.setattr(models, "_SAFE_MARGIN", 0)
    assert answers(40, int8=True).prediction.tolist() != exact


@pytest.mark.parametrize("int8", [False, True])
def test_an_applications_own_autocast_changes_no_answer(int8, threads):
    def answers():
        return sprout_hf.load("sprout-nano", int8=int8, max_new_tokens=6)(PROMPTS[:8])

    with torch.autocast("cpu"):
        found = answers()
    assert found == answers() and all(answer.text for answer in found)


def test_int8_is_the_default_only_for_short_greedy_answers_of_a_wide_model(labeller, monkeypatch):
    def is_int8(model, **settings):
        return sprout_hf.load(model, **settings)._predictor.model._in_int8 is not None

    assert not is_int8(labeller)
    monkeypatch.setattr(predictor, "gains_from_int8", lambda config: True)
    assert is_int8(labeller) and not is_int8("sprout-nano")
    others = [{"int8": False}, {"dtype": "float32"}, {"temperature": 0.5}, {"choices": ["animal", "plant"]}]
    assert not any(is_int8(labeller, **settings) for settings in others)
    with pytest.raises(SproutError, match="greedy decoding on a CPU"):
        is_int8(labeller, int8=True, temperature=1)
    with pytest.raises(SproutError, match="one of these types"):
        is_int8(save_family("lfm2"), int8=True)
