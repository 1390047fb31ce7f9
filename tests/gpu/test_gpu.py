"""What only a GPU or a Mac can show. With SPROUT_TEST_DEVICE=cpu, the tests themselves can be tried anywhere."""

import os

import numpy as np
import pytest
import torch
from helpers import gradients, losses, sprout, tiny_model, uneven_pairs, weights, write_jsonl
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from sprout_hf.client import AdamParams, Datum, ModelInput, ServiceClient
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.loading.devices import best_device
from sprout_hf.tokenization.sequences import TokenSequence

DEVICE = os.environ.get("SPROUT_TEST_DEVICE", best_device())
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and "SPROUT_TEST_DEVICE" not in os.environ, reason="needs a GPU")


@pytest.fixture
def flags(tiny):
    data = {"dataset_name": write_jsonl("pairs.jsonl", uneven_pairs(16)), "validation_fraction": 0.25}
    return {"model_name_or_path": tiny, "max_steps": 4, "per_device_train_batch_size": 4, **data}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
@pytest.mark.parametrize("shared_heads", [False, True])
def test_the_attention_kernel_gives_the_cpus_scores_and_gradient(dtype, shared_heads):
    if dtype is torch.bfloat16 and DEVICE == "cuda" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    model = tiny_model()
    if shared_heads:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=300, num_key_value_heads=2, initializer_range=0.1, **sizes))
    rng = np.random.default_rng(0)
    documents, results = [TokenSequence.from_tokens(rng.integers(300, size=n), np.ones(n)) for n in (40, 2, 23)], []
    for device, narrow in (("cpu", None), (DEVICE, dtype)):
        with torch.autocast(device, narrow, enabled=narrow is not None):
            scores = torch.cat(target_logprobs(model.to(device), documents))
        scores.sum().backward()
        results.append((scores.cpu(), torch.cat([own.flatten().cpu() for own in gradients(model).values()])))
    (expected, grad), (found, found_grad) = results
    torch.testing.assert_close(found, expected, atol=0.15 if dtype else 1e-3, rtol=0)
    assert (found_grad - grad).norm() < (0.1 if dtype else 1e-3) * grad.norm()


@pytest.mark.parametrize("recipe", ["sft", "dpo", "orpo"])
def test_a_recipe_follows_the_cpu_and_resumes(flags, recipe):
    sprout(recipe, output_dir="cpu", device="cpu", **flags)
    for stop in ({"stop_after": 2}, {}):
        sprout(recipe, output_dir="out", device=DEVICE, resume=True, **flags | stop)
    found, expected = ([line["loss"] for line in losses(own) if "loss" in line] for own in ("out", "cpu"))
    assert found == pytest.approx(expected, rel=0.05)
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.float32


@pytest.mark.parametrize("more", [{}, {"dtype": "bfloat16"}, {"load_in_8bit": True}, {"load_in_4bit": True}], ids=str)
def test_lora_passes_the_checks_and_learns(flags, more):
    flags |= {"use_peft": True, "device": DEVICE, "learning_rate": 1e-2, "max_steps": 12, **more}
    sprout("check", **flags)
    sprout("sft", output_dir="out", **flags)
    assert losses("out")[-1]["eval_loss"] < losses("out")[0]["eval_loss"]
    assert {own.dtype for own in weights("out").values()} == {torch.float32}


def test_greedy_answers_are_the_cpus(capsys):
    answers = []
    for device in ("cpu", DEVICE):
        sprout("generate", words="cat", temperature=0, max_new_tokens=30, device=device, dtype="float32")
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]


def test_two_clients_learn_at_once(tiny):
    datum = Datum(ModelInput.from_ints([1, 2, 3]), {"target_tokens": [2, 3, 4], "weights": [1.0] * 3})
    clients = [ServiceClient(device=DEVICE).create_lora_training_client(str(tiny), rank=2) for _ in range(2)]
    steps = [
        [(own.forward_backward([datum], "cross_entropy"), own.optim_step(AdamParams(1e-3)))[0] for own in clients]
        for _ in range(8)
    ]
    for first, last in zip(steps[0], steps[-1], strict=True):
        assert last.result().metrics["loss:sum"] < first.result().metrics["loss:sum"]
