import asyncio
import json
import os
import runpy
import threading
from pathlib import Path

import pytest
import torch
from helpers import ROOT, gradients, logits_of, same_weights, sprout, user
from peft import PeftModel
from transformers import AutoModelForCausalLM

from sprout_hf import SproutError
from sprout_hf.client import AdamParams, Datum, ModelInput, SamplingParams, ServiceClient, TensorData

ADAM = AdamParams(learning_rate=1e-2, eps=1e-8, weight_decay=0.1)
PROMPT = ModelInput.from_ints([797, 10, 66, 101])


def make_data(lengths=(30, 3, 17, 9), **changes):
    generator, data = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids, noise = torch.randint(790, (length + 1,), generator=generator), torch.randn(3, length, generator=generator)
        inputs = {
            "target_tokens": ids[1:].tolist(),
            "weights": noise[0],
            "advantages": noise[1].numpy(),
            "logprobs": noise[2] - 7,
        }
        data.append(Datum(ModelInput.from_ints(ids[:-1]), inputs | changes))
    return data


def train_step(client):
    client.forward_backward(make_data(), "cross_entropy")
    return client.optim_step(ADAM).result()


@pytest.fixture
def client(tiny, monkeypatch):
    monkeypatch.setattr("sprout_hf.engine.forward.micro_batch_tokens", lambda *model: 25)
    client = ServiceClient(device="cpu").create_lora_training_client(tiny, rank=4, seed=0)
    train_step(client)  # so that both halves of each LoRA pair have gradients
    return client


def plain_logprobs(model, datum):
    logits = model(input_ids=torch.tensor([datum.model_input.to_ints()])).logits[0]
    return logits.log_softmax(-1).gather(1, datum.loss_fn_inputs["target_tokens"].to_torch()[:, None])[:, 0]


@pytest.mark.parametrize(
    ("name", "config", "formula"),
    [
        ("cross_entropy", None, lambda p, q, r, a, w: -w * p),
        ("importance_sampling", None, lambda p, q, r, a, w: -r * a),
        ("ppo", None, lambda p, q, r, a, w: -torch.min(r * a, r.clip(0.8, 1.2) * a)),
        ("ppo", {"clip_high_threshold": 2}, lambda p, q, r, a, w: -torch.min(r * a, r.clip(0.8, 2) * a)),
        ("cispo", None, lambda p, q, r, a, w: -r.clip(0, 4).detach() * p * a),
        ("dro", {"beta": 0.3}, lambda p, q, r, a, w: -(p * a - 0.15 * (p - q) ** 2)),
    ],
)
def test_each_loss_and_its_gradient(client, name, config, formula):
    data, expected = make_data(), 0
    unchanged = client.forward(data, name, config).result()
    output = client.forward_backward(data, name, config).result()
    found = gradients(client._model)
    for datum, result in zip(data, output.loss_fn_outputs, strict=True):
        p = plain_logprobs(client._model, datum)
        q, a, w = (datum.loss_fn_inputs[key].to_torch() for key in ("logprobs", "advantages", "weights"))
        torch.testing.assert_close(result["logprobs"].to_torch(), p)
        expected += formula(p, q, (p - q).exp(), a, w).sum()
    expected.backward()
    assert [output.metrics["loss:sum"], unchanged.metrics["loss:sum"]] == pytest.approx([expected.item()] * 2, rel=1e-4)
    torch.testing.assert_close(found, gradients(client._model), atol=1e-3, rtol=1e-3)


def test_a_custom_loss_may_couple_the_data(client):
    def loss(data, logprobs):
        return (logprobs[0].mean() - logprobs[2].mean()).square(), {"mine": 1.0}

    assert client.forward_backward_custom(make_data(), loss).result().metrics["mine"] == 1
    found = gradients(client._model)
    loss(None, [plain_logprobs(client._model, datum) for datum in make_data()])[0].backward()
    torch.testing.assert_close(found, gradients(client._model), atol=1e-5, rtol=1e-3)


def test_two_halves_equal_one_whole(client):
    client.forward_backward(make_data(), "cross_entropy").result()
    whole = gradients(client._model)
    client.forward_backward(make_data()[:2], "cross_entropy")
    client.forward_backward(make_data()[2:], "cross_entropy").result()
    torch.testing.assert_close(gradients(client._model), whole, atol=1e-3, rtol=1e-3)


def test_optim_step_is_torchs_adamw(tiny):
    client = ServiceClient(device="cpu").create_lora_training_client(tiny, rank=2)
    ours = [parameter for parameter in client._model.parameters() if parameter.requires_grad]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    optimizer = torch.optim.AdamW(theirs, 1e-2, (0.8, 0.95), 1e-12, 0.1)
    for _ in range(3):
        client.forward_backward(make_data(), "cross_entropy").result()
        for one, other in zip(ours, theirs, strict=True):
            other.grad = one.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        optimizer.step()
        step = client.optim_step(AdamParams(1e-2, beta1=0.8, weight_decay=0.1, grad_clip_norm=0.5)).result()
        assert step.metrics["grad_norm"] == norm.item() > 0.5 and all(map(torch.equal, ours, theirs))


def test_a_restored_state_continues_bit_for_bit(client):
    path, service = client.save_state("a").result().path, ServiceClient(device="cpu")
    clients = [
        client,
        service.create_training_client_from_state_with_optimizer(path),
        service.create_training_client_from_state(path),
    ]
    original, restored, fresh = (train_step(own) and own.save_state("b").result().path for own in clients)
    assert same_weights(original, restored) and not same_weights(original, fresh)
    with pytest.raises(SproutError, match="overwrite=True"):
        client.save_state("a").result()
    assert same_weights(client.save_state("a", overwrite=True).result().path, original)


@pytest.mark.parametrize("head", [True, False])
def test_saved_weights_are_ordinary_adapters(tiny, head):
    client = ServiceClient(device="cpu").create_lora_training_client(tiny, rank=2, train_unembed=head, train_mlp=False)
    train_step(client)
    path = client.save_weights_for_sampler("w").result().path
    sprout("export", path, "merged")
    sprout("evaluate", path, num_prompts=1, max_new_tokens=2)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert merged.config.tie_word_embeddings != head and "mlp" not in str(list(client._parameters))
    for model in (merged, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), path)):
        torch.testing.assert_close(logits_of(model), logits_of(client._model), atol=1e-4, rtol=0)


def test_a_sampler_is_a_snapshot_that_agrees_with_the_trainer(client):
    sampler, greedy = client.save_weights_and_get_sampling_client(), SamplingParams(12, temperature=0)
    response = sampler.sample(PROMPT, 2, greedy, include_prompt_logprobs=True).result()
    sequence = response.sequences[0]
    ids = PROMPT.to_ints() + sequence.tokens
    assert client._model.generate(torch.tensor([PROMPT.to_ints()]), max_new_tokens=12)[0].tolist() == ids
    trained = plain_logprobs(client._model, Datum(ModelInput.from_ints(ids[:-1]), {"target_tokens": ids[1:]})).tolist()
    assert response.prompt_logprobs[1:] + sequence.logprobs == pytest.approx(trained, abs=1e-4)
    train_step(client)
    assert sampler.compute_logprobs(PROMPT).result() == response.prompt_logprobs and response.prompt_logprobs[0] is None
    assert client.save_weights_and_get_sampling_client().compute_logprobs(PROMPT).result() != response.prompt_logprobs


def test_stops_and_seeds(tuned, tokenizer):
    sampler = ServiceClient().create_sampling_client(base_model=tuned)
    prompt = ModelInput.from_text("Write a short story.\n", tuned, chat=True)
    assert (
        prompt.to_ints()
        == tokenizer.apply_chat_template([user("Write a short story.\n")], add_generation_prompt=True)["input_ids"]
    )

    def write(**params):
        return sampler.sample(prompt, 2, SamplingParams(seed=1, top_k=3, **params)).result().sequences

    first, second = write()
    assert write() == [first, second] and first != second
    assert (first.stop_reason, first.tokens[-1]) == ("stop", tokenizer.eos_token_id)
    assert write(stop=[])[0].stop_reason == "length" and len(write(stop=[])[0].tokens) == 256 - prompt.length
    text, phrase = tokenizer.decode(first.tokens), tokenizer.decode(first.tokens[5:8])[1:]
    assert tokenizer.decode(write(stop=phrase)[0].tokens) == text[: text.index(phrase) + len(phrase)]
    assert write(stop=[first.tokens[0]])[0].tokens == first.tokens[:1]


def test_futures_keep_their_order_time_out_and_can_be_awaited(client):
    gate = threading.Event()
    slow = client.forward_backward_custom(make_data(), lambda data, logprobs: (gate.wait() * logprobs[0].sum(), {}))
    step = client.optim_step(ADAM)
    with pytest.raises(TimeoutError):
        step.result(timeout=0.01)

    async def main():
        with pytest.raises(TimeoutError):
            await step.result_async(timeout=0.01)
        gate.set()
        sampler = await client.save_weights_and_get_sampling_client_async()
        assert slow.done() and (await step).metrics["grad_norm"] > 0
        assert (await (await client.optim_step_async(ADAM))).metrics["grad_norm"] == 0
        return await sampler.sample_async(PROMPT, 3, SamplingParams(1))

    assert len(asyncio.run(main()).sequences) == 3


@pytest.mark.parametrize(
    ("bad", "loss", "cause"),
    [
        (make_data([3], weights=[1.0]), "cross_entropy", "datum 4: weights has shape"),
        (make_data([2], target_tokens=[1, 800]), "cross_entropy", "outside the vocabulary"),
        (make_data([2], target_tokens=[1, -100]), "cross_entropy", "outside the vocabulary"),
        (make_data([2], target_tokens=[1, 1.5]), "cross_entropy", "whole numbers"),
        (make_data([257]), "cross_entropy", "beyond the context"),
        (make_data([1], weights=[float("nan")]), "cross_entropy", "NaN"),
        (make_data([1], logprobs=[-999.0]), "importance_sampling", "not finite"),
        ([Datum(PROMPT, {"target_tokens": [1] * 4})], "ppo", "has no 'logprobs'"),
        ([], "mse", "unknown loss"),
    ],
)
def test_a_failed_call_raises_from_its_own_future_and_leaves_no_gradient(client, bad, loss, cause):
    client.forward_backward(make_data(), "cross_entropy").result()
    expected = gradients(client._model)
    client.forward_backward(make_data(), "cross_entropy")
    failed = client.forward_backward(make_data() + bad, loss)
    client.forward(make_data(), "cross_entropy").result()
    with pytest.raises(SproutError, match=cause):
        failed.result()
    torch.testing.assert_close(gradients(client._model), expected, atol=0, rtol=0)


def test_other_refusals(client, adapter):
    for name in ("../up", "/tmp/x", "a/b", "..", ""):
        with pytest.raises(SproutError, match="cannot name a checkpoint"):
            client.save_state(name).result()
    with pytest.raises(ValueError, match="empty"):
        client.forward([], "cross_entropy").result()
    with pytest.raises(SproutError, match="is an adapter"):
        ServiceClient().create_lora_training_client(adapter)
    assert not list(Path().iterdir())


def test_tensor_data():
    data = TensorData.from_torch(torch.arange(4).view(2, 2))
    assert (data.data, data.dtype, data.shape, data.tolist()) == ([0, 1, 2, 3], "int64", [2, 2], [[0, 1], [2, 3]])


def test_the_real_tinker_packages_objects_are_accepted(client):
    types = pytest.importorskip("tinker").types
    inputs = {"target_tokens": [10, 66, 101, 5], "weights": [0.0, 0.0, 0.0, 1.0]}
    theirs = types.Datum(types.ModelInput.from_ints(PROMPT.to_ints()), inputs)
    expected = client.forward([Datum(PROMPT, inputs)], "cross_entropy").result()
    assert client.forward_backward([theirs], "cross_entropy").result() == expected
    assert client.optim_step(types.AdamParams(learning_rate=1e-3)).result().metrics["grad_norm"] > 0
    sampler = client.save_weights_and_get_sampling_client()
    found = sampler.sample(theirs.model_input, 1, types.SamplingParams(max_tokens=5, seed=3)).result()
    assert found == sampler.sample(PROMPT, 1, SamplingParams(max_tokens=5, seed=3)).result()


def test_the_supervised_example():
    example = runpy.run_path(ROOT / "examples/supervised_loop.py")
    assert example["losses"][-1] < example["losses"][0] / 2 and "Beep" in example["story"]


@pytest.mark.long
def test_the_reinforcement_example():
    rewards = runpy.run_path(ROOT / "examples/reinforcement_loop.py")["mean_rewards"]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3


@pytest.mark.skipif(not os.environ.get("SPROUT_TEST_HUB"), reason="set SPROUT_TEST_HUB to download SmolLM2")
def test_smollm2():
    client = ServiceClient().create_lora_training_client("HuggingFaceTB/SmolLM2-135M-Instruct", rank=4, seed=0)
    data = make_data([9], weights=[1.0] * 9)
    before = client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"]
    client.optim_step(AdamParams(1e-3))
    assert client.forward(data, "cross_entropy").result().metrics["loss:sum"] < before
    assert (
        client.save_weights_and_get_sampling_client().sample(PROMPT, 1, SamplingParams(3)).result().sequences[0].tokens
    )


def test_an_adapter_of_another_scale_is_not_loaded_into_a_client(client):
    state = Path(client.save_state("state").result().path)
    config = json.loads((state / "adapter_config.json").read_text())
    (state / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] * 2}))
    with pytest.raises(SproutError, match="another lora_alpha"):
        client.load_state(str(state)).result()


def test_the_types_are_a_module_as_in_the_sdk():
    import sprout_hf.client.types
    from sprout_hf import client
    from sprout_hf.client import types
    from sprout_hf.tinker.client.types import Datum as DatumOfTypes

    assert types is sprout_hf.client.types and DatumOfTypes is Datum
    for name in set(client.__all__) - {"APIFuture", "SamplingClient", "ServiceClient", "TrainingClient", "types"}:
        assert getattr(types, name) is getattr(client, name)
    assert types.ModelData
