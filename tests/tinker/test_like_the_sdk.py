"""The in-process client against the installed SDK's names and habits."""

import asyncio
import inspect
import json
from pathlib import Path

import pytest
import torch

from sprout_hf import SproutError, client

tinker = pytest.importorskip("tinker")

HOSTED = {
    "ServiceClient": {"copy_weights", "create_custom_loss", "create_rest_client", "get_server_capabilities"},
    "TrainingClient": {"save_weights_external"},
    "SamplingClient": {"create", "get_sampler_handle", "from_sampler_handle", "on_queue_state_change"},
}
DATA = [client.Datum(client.ModelInput.from_ints([1, 2, 3]), {"target_tokens": [2, 3, 4], "weights": [1, 1, 1]})]


@pytest.fixture
def trainer(tiny):
    service = client.ServiceClient({"by": "me"}, display_name="trial", device="cpu")
    return service.create_lora_training_client(tiny, rank=2, seed=0).result()


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(own.name, own.kind, own.default) for own in found if own.kind != own.VAR_KEYWORD]


@pytest.mark.parametrize("name", HOSTED)
def test_every_method_takes_what_the_sdks_takes(name):
    theirs, ours = getattr(tinker, name), getattr(client, name)
    public = {own for own, _ in inspect.getmembers(theirs, inspect.isfunction) if own[0] != "_" or own == "__init__"}
    missing = {own.removesuffix("_async") for own in public if not hasattr(ours, own)}
    assert missing - {"get_telemetry", "get_console_url"} == HOSTED[name]
    for method in (own for own in public if hasattr(ours, own) and (own != "__init__" or name == "ServiceClient")):
        expected = parameters(getattr(theirs, method))
        assert parameters(getattr(ours, method))[: len(expected)] == expected, method
        assert inspect.iscoroutinefunction(getattr(ours, method)) == method.endswith("_async")


@pytest.mark.parametrize("name", ["AdamParams", "SamplingParams"])
def test_the_defaults_are_the_sdks(name):
    assert vars(getattr(client, name)()) == getattr(tinker, name)().model_dump()


def test_a_new_client_is_its_own_future_and_keeps_the_users_labels(trainer, tiny):
    async def awaited():
        return await trainer.save_weights_and_get_sampling_client("again")

    assert asyncio.run(awaited()).get_base_model() == trainer.get_info().model_data.model_name == str(tiny)
    trainer.save_weights_and_get_sampling_client("again")
    saved = json.loads(
        Path(trainer.save_state("s", 3600, False, {"n": "1"}).result().path, "user_metadata.json").read_text()
    )
    assert (saved["run"], saved["checkpoint"]) == ({"by": "me", "display_name": "trial"}, {"n": "1"})
    chunks = [client.EncodedTextChunk([1, 2]), tinker.EncodedTextChunk(tokens=[3])]
    assert client.ModelInput(chunks=chunks) == client.ModelInput((1, 2, 3))
    with pytest.raises(SproutError, match="dimuon is not supported"):
        trainer.optim_step(tinker.types.DimuonParams(learning_rate=1))


def test_a_step_that_was_queued_behind_a_failed_custom_loss_is_not_taken(trainer):
    before = trainer.forward_backward(DATA, "cross_entropy").result().metrics
    trainer.forward_backward_custom(DATA, lambda data, logprobs: 1 / 0)
    with pytest.raises(SproutError, match=r"no step was taken.*division by zero"):
        trainer.optim_step(client.AdamParams()).result()
    assert trainer.forward(DATA, "cross_entropy").result().metrics == before
    with pytest.raises(ZeroDivisionError):
        trainer.forward_backward_custom(DATA, lambda data, logprobs: 1 / 0).result()
    assert trainer.optim_step(adam_params=client.AdamParams()).result().metrics["grad_norm"] > 0


@pytest.mark.parametrize("shift", [0.1, 1.0])
def test_gspo_clips_the_geometric_mean_of_the_ratios(trainer, shift):
    logprobs = trainer.forward(DATA, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_torch()
    inputs = {
        "logprobs": logprobs - torch.tensor([9, 0, 2 * shift]),
        "advantages": [0, 2, 2],
        "sequence_ratio_mask": [0, 1, 1],
    }
    datum = client.Datum(DATA[0].model_input, DATA[0].loss_fn_inputs | inputs)
    loss = trainer.forward_backward([datum], "gspo").result().metrics["loss:sum"]
    assert loss == pytest.approx(-4 * min(2.718282**shift, 1.2), rel=1e-4)
    assert (trainer.optim_step(client.AdamParams()).result().metrics["grad_norm"] == 0) == (shift == 1)


def test_a_step_is_never_taken_on_part_of_its_gradient(trainer):
    before = trainer.forward_backward(DATA, "cross_entropy").result().metrics
    trainer.forward_backward([client.Datum(DATA[0].model_input, {"target_tokens": [1]})], "cross_entropy")
    with pytest.raises(SproutError, match="no step was taken"):
        trainer.optim_step(client.AdamParams()).result()
    assert trainer.forward(DATA, "cross_entropy").result().metrics == before
