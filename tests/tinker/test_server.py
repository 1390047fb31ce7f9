"""The real SDK, unpatched, against servers on loopback."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from helpers import ROOT

from sprout_hf import SproutError, client
from sprout_hf.tinker.server import limits, network, sessions

tinker = pytest.importorskip("tinker")
ADAM = {"learning_rate": 1e-2, "eps": 1e-8}
LOSSES = ["cross_entropy", "importance_sampling", "ppo", "gspo", "cispo", "dro"]
KEY = "tml-" + "k" * 20


@contextmanager
def serving(*words, **variables):
    command = [sys.executable, "-m", "sprout_hf", "tinker-server", "--port", "0", "--device", "cpu", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            process.url = next(
                found[1] for line in process.stdout if (found := re.search(r"(http://127.0.0.1:\d+)", line))
            )
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    with serving(tiny, "sprout-nano", "--root", root) as process:
        process.root = root
        yield process


@pytest.fixture
def service(server):
    with tinker.ServiceClient(base_url=server.url, api_key="tml-any") as service:
        yield service


def data_for(module, lengths=(30, 3, 17)):
    generator, data = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids, noise = torch.randint(790, (length + 1,), generator=generator), torch.randn(3, length, generator=generator)
        inputs = {"target_tokens": ids[1:], "weights": noise[0], "advantages": noise[1], "logprobs": noise[2] - 7}
        inputs["sequence_ratio_mask"] = (noise[0] > -1).float()
        data.append(module.Datum(module.ModelInput.from_ints(ids[:-1].tolist()), inputs))
    return data


def coupled(data, logprobs):
    return torch.sigmoid(logprobs[0].mean() - logprobs[1].mean()) + logprobs[2].mean(), {"own": 1.0}


def program(module, service, model):
    """The same lines under either package."""
    trainer, data, found = service.create_lora_training_client(model, rank=4, seed=0).result(), data_for(module), []
    for loss in LOSSES:
        trainer.forward(data, "cross_entropy")  # which must add no gradient
        output = trainer.forward_backward(data, loss, {"beta": 0.3} if loss == "dro" else None)
        trainer.optim_step(module.AdamParams(**ADAM))
        found += [output.result().metrics["loss:sum"], *output.result().loss_fn_outputs[1]["logprobs"].tolist()]
    found.append(trainer.forward_backward_custom(data, coupled).result().metrics["loss:sum"])
    trainer.optim_step(module.AdamParams(**ADAM))
    trainer = service.create_training_client_from_state_with_optimizer(trainer.save_state("s").result().path).result()
    trainer.forward_backward(data, "cross_entropy")
    trainer.optim_step(module.AdamParams(**ADAM))
    prompt = module.ModelInput(chunks=[module.EncodedTextChunk(tokens=trainer.get_tokenizer().encode("Once upon a"))])
    for sampler in (
        trainer.save_weights_and_get_sampling_client().result(),
        trainer.create_sampling_client(trainer.save_weights_for_sampler("w").result().path).result(),
        service.create_sampling_client(base_model=model).result(),
    ):
        sampled = sampler.sample(prompt, 2, module.SamplingParams(max_tokens=5, seed=1), True).result()
        found += [value for own in sampled.sequences for value in (*own.tokens, *own.logprobs, own.stop_reason)]
        found += [*sampled.prompt_logprobs, *sampler.compute_logprobs(prompt, prompt_logprobs_last_n=1).result()]
    return found


def test_clients_at_once_each_get_what_the_client_in_process_gives(server, tiny):
    def over_http(_):
        with tinker.ServiceClient(base_url=server.url, api_key="tml-any") as service:
            return program(tinker, service, str(tiny))

    expected = program(client, client.ServiceClient(device="cpu"), str(tiny))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(over_http, range(3))) == [expected] * 3


def test_the_tokenizer_needs_no_code_of_ours(service):
    trainer = service.create_lora_training_client("sprout-nano", rank=1).result()
    chat = [{"role": "user", "content": "Héllo  there"}]
    expected = client.ModelInput.from_text(chat[0]["content"], "sprout-nano", chat=True).to_ints()
    for tokenizer in (trainer.get_tokenizer(), trainer.save_weights_and_get_sampling_client().result().get_tokenizer()):
        assert not type(tokenizer).__module__.startswith("sprout")
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == expected


def test_failures_are_the_sdks_own_and_the_client_goes_on(service, tiny):
    trainer, data = service.create_lora_training_client(str(tiny), rank=2).result(), data_for(tinker)
    wide = tinker.Datum(data[1].model_input, {"target_tokens": torch.zeros(3, 9, dtype=torch.long)})
    sampler = trainer.save_weights_and_get_sampling_client().result()
    for call, cause in [
        (lambda: trainer.forward_backward(data_for(tinker, [300]), "cross_entropy"), "beyond the context"),
        (lambda: trainer.forward_backward([wide], "cross_entropy"), "several targets"),
        (lambda: trainer.forward_backward(data, "stable_reinforce"), "set loss_fn to"),
        (lambda: trainer.optim_step(tinker.types.DimuonParams(learning_rate=1)), "dimuon is not supported"),
        (lambda: trainer.save_state("../out"), "cannot name a checkpoint"),
        (lambda: trainer.save_weights_external("x"), "not supported"),
        (lambda: sampler.sample(data[1].model_input, 1, tinker.SamplingParams(), True, 5), "topk_prompt_logprobs"),
        (lambda: sampler.sample(data[1].model_input, 10**9, tinker.SamplingParams()), "limit of 1,024"),
        (lambda: service.create_lora_training_client(str(ROOT)), "does not serve"),
        (lambda: service.create_lora_training_client(str(tiny), rank=10**6), "limit of 512"),
        (lambda: service.create_training_client_from_state(str(tiny)), "not a path that a save"),
        (lambda: service.create_sampling_client(f"tinker://{trainer.model_id}/weights/../.."), "cannot name"),
        (lambda: service.create_sampling_client("tinker://../weights/x"), "no training run"),
    ]:
        with pytest.raises(tinker.TinkerError, match=cause):
            call().result(timeout=20)
    assert len(trainer.forward_backward(data_for(tinker, [2] * 1030), "cross_entropy").result().loss_fn_outputs) == 1030


def test_a_loop_keeps_only_the_samplers_that_it_uses(service, tiny):
    trainer, prompt = (
        service.create_lora_training_client(str(tiny), rank=2).result(),
        tinker.ModelInput.from_ints([1, 2]),
    )
    used, unused = (trainer.save_weights_and_get_sampling_client().result() for _ in range(2))
    for _ in range(limits.MAX_SAMPLERS):
        trainer.save_weights_and_get_sampling_client().result()
        assert used.compute_logprobs(prompt).result()[1] < 0
    with pytest.raises(tinker.TinkerError, match="was dropped"):
        unused.compute_logprobs(prompt).result()


class Plain:
    """The JSON protocol of SDK 0.15."""

    def __init__(self, url, model, key="tml-any", rank=4):
        self.http = httpx.Client(base_url=f"{url}/api/v1", headers={"X-API-Key": key}, timeout=60)
        self.session = self.post("create_session", tags=[], sdk_version="0.15.0")["session_id"]
        lora = {"rank": rank, "seed": 0}
        created = self.post(
            "create_model", session_id=self.session, model_seq_id=0, base_model=str(model), lora_config=lora
        )
        self.model_id = self.result(created)["model_id"]

    def post(self, route, **body):
        return self.http.post(route, json=body).json()

    def call(self, route, seq_id, **body):
        if route.startswith("forward"):
            inputs = {
                "target_tokens": {"data": [2, 3], "dtype": "int64"},
                "weights": {"data": [1, 1], "dtype": "float32"},
            }
            datum = {"model_input": {"chunks": [{"tokens": [1, 2]}]}, "loss_fn_inputs": inputs}
            body[f"{route}_input"] = {"data": [datum], "loss_fn": "cross_entropy"}
        return self.post(route, model_id=self.model_id, seq_id=seq_id, **body)

    def result(self, promise):
        return self.post("retrieve_future", request_id=promise["request_id"])


def test_json_calls_take_effect_once_and_in_order(server, tiny):
    tidy, muddled = Plain(server.url, tiny), Plain(server.url, tiny)
    routes = {1: "forward", 2: "forward_backward", 3: "optim_step", 4: "forward"}
    results = []
    for own, order in ((tidy, [1, 2, 3, 4]), (muddled, [4, 3, 2, 2, 1, 3, 2])):
        promises = {seq_id: own.call(routes[seq_id], seq_id, adam_params=ADAM) for seq_id in order}
        results.append([own.result(promises[seq_id]) for seq_id in routes])
    assert results[0] == results[1] and results[0][3]["metrics"]["loss:sum"] < results[0][0]["metrics"]["loss:sum"]
    path = tidy.result(tidy.call("save_weights", 5, path="s"))["path"]
    fresh = Plain(server.url, tiny)
    fresh.call("load_weights", 1, path=path, optimizer=True)
    assert fresh.result(fresh.call("forward", 2)) == results[0][3]


def test_calls_after_one_that_never_arrives_fail(monkeypatch):
    monkeypatch.setattr(sessions, "MISSING_CALL_TIMEOUT", 0.01)

    async def run():
        order = sessions.OrderedCalls(asyncio.ensure_future(asyncio.sleep(0, "client")))
        for seq_id, cause in ((2, "request 1 never arrived"), (1, "has passed")):
            with pytest.raises(SproutError, match=cause):
                await order.add(seq_id, lambda own: asyncio.sleep(0, own))
        result = await order.add(3, lambda client: asyncio.sleep(0, client))
        monkeypatch.setattr(sessions, "MISSING_CALL_TIMEOUT", 1000)
        stranded = order.add(5, lambda client: asyncio.sleep(0, client))
        order.close()
        await order.worker
        assert "request 4 never arrived" in str(stranded.exception())
        return result

    assert asyncio.run(run()) == "client"


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({}, "{}", 200),
        ({"X-API-Key": ""}, "{}", 401),
        ({"Origin": "http://127.0.0.1:3000"}, "{}", 403),
        ({"Host": "page.invalid"}, "{}", 403),
        ({}, "{", 400),
        ({}, "[" * 100_000, 400),
    ],
    ids=range(6),
)
def test_who_is_answered(server, headers, body, status):
    answer = httpx.post(f"{server.url}/api/v1/create_session", headers={"X-API-Key": "tml-a"} | headers, content=body)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers


def test_a_large_request_is_refused_before_it_is_read(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=10) as connection:
        lines = ["POST /api/v1/forward HTTP/1.1", "Host: localhost", "X-API-Key: tml-a", f"Content-Length: {10**10}"]
        connection.sendall(("\r\n".join(lines) + "\r\n\r\n").encode())
        assert b" 413 " in connection.recv(1000)
    chunks = (b" " * (1 << 20) for _ in range(33))
    assert httpx.post(f"{server.url}/api/v1/forward", headers={"X-API-Key": "tml-a"}, content=chunks).status_code == 413


def test_another_address_always_has_a_key(monkeypatch):
    assert network.api_key(required=False) is None and len(network.api_key(required=True)) > 40
    monkeypatch.setenv("SPROUT_TINKER_KEY", "tml-short")
    with pytest.raises(SproutError, match="at least 20"):
        network.api_key(required=True)


@pytest.mark.long
def test_states_outlive_a_server_and_silent_sessions_do_not(server, service):
    trainer, data = (
        service.create_lora_training_client("sprout-nano", 4, user_metadata={"a": "b"}).result(),
        data_for(tinker),
    )
    trainer.forward_backward(data, "cross_entropy")
    trainer.optim_step(tinker.AdamParams(**ADAM))
    path, expected = trainer.save_state("kept").result().path, trainer.forward(data, "cross_entropy").result().metrics
    with serving("sprout-nano", "--root", server.root, "--session_timeout", 2, SPROUT_TINKER_KEY=KEY) as other:
        with pytest.raises(tinker.AuthenticationError):
            tinker.ServiceClient(base_url=other.url, api_key="tml-any").create_lora_training_client("sprout-nano")
        with tinker.ServiceClient(base_url=other.url, api_key=KEY) as again:
            restored = again.create_training_client_from_state(path).result()
            assert restored.forward(data, "cross_entropy").result().metrics == expected
            rest = again.create_rest_client()
            assert rest.get_training_run_by_tinker_path(path).result().user_metadata == {"a": "b"}
            assert [own.tinker_path for own in rest.list_checkpoints(trainer.model_id).result().checkpoints] == [path]
            rest.delete_checkpoint_from_tinker_path(path).result()
            assert not rest.list_checkpoints(trainer.model_id).result().checkpoints

        silent, memory = Plain(other.url, "sprout-nano", KEY, rank=512), psutil.Process(other.pid).memory_info
        silent.call("forward_backward", 1)
        silent.result(silent.call("optim_step", 2, adam_params=ADAM))  # 160 MB of weights and moments
        held = memory().rss
        assert any("fell silent" in line for line in other.stdout)
        assert "fell silent" in silent.call("forward", 3)["detail"]
        assert sys.platform != "linux" or memory().rss < held - 100e6


def test_sdk_0_15(server, tiny):
    if not (python := os.environ.get("SPROUT_TEST_OLD_TINKER")):
        pytest.skip("set SPROUT_TEST_OLD_TINKER to a Python that has tinker 0.15")
    variables = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": "tml-any"}
    script = Path(__file__).with_name("old_sdk.py")
    subprocess.run([python, script, "sprout-nano"], env=os.environ | variables, check=True, timeout=120)


@pytest.mark.parametrize("fault", ["a long row", "several targets"])
def test_no_step_follows_a_failed_backward_pass(service, tiny, fault):
    trainer, data = service.create_lora_training_client(str(tiny), rank=2).result(), data_for(tinker)
    wide = tinker.Datum(data[1].model_input, {"target_tokens": torch.zeros(3, 9, dtype=torch.long)})
    before = trainer.forward_backward(data, "cross_entropy").result().metrics
    trainer.forward_backward(data_for(tinker, [300]) if fault == "a long row" else [wide], "cross_entropy")
    with pytest.raises(tinker.TinkerError, match="no step was taken"):
        trainer.optim_step(tinker.AdamParams(**ADAM)).result(timeout=20)
    assert trainer.forward(data, "cross_entropy").result().metrics == before
