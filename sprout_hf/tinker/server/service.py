"""The handlers of Tinker's requests."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace

from tinker.proto import tinker_public_pb2 as proto

from sprout_hf.errors import SproutError, first_line
from sprout_hf.storage import Json
from sprout_hf.tinker.client.training import TrainingClient
from sprout_hf.tinker.client.types import SampleResponse, require_adam
from sprout_hf.tinker.server.limits import (
    MAX_RANK,
    MAX_SAMPLERS,
    MAX_SAMPLES,
    MAX_TRAINING_CLIENTS,
    RequestError,
    require_within,
)
from sprout_hf.tinker.server.sessions import Call, OrderedCalls, Sampler, Sessions, Training
from sprout_hf.tinker.server.store import HostedModel, Store
from sprout_hf.tinker.server.wire import adam_params, batch_from_json, batch_from_proto, model_input, sampling_params

logger = logging.getLogger(__name__)

_SAMPLE_OPTIONS = (
    *("topk_prompt_logprobs", "topk_sample_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k"),
    "prompt_logprobs_last_n",
)


class Service:
    """Handles Tinker's requests. Slow ones return a `request_id`, which the SDK then polls for the result.

    The payload of a training request is parsed only when the request runs. Rejecting it on arrival would leave a gap
    in its client's `seq_id` order.
    """

    def __init__(self, store: Store, sessions: Sessions) -> None:
        self.store, self.sessions = store, sessions

    # Sessions

    def create_session(self, request: Json) -> Json:
        return {"type": "create_session", "session_id": self.sessions.create().id}

    def session_heartbeat(self, request: Json) -> Json:
        self.sessions.of(request["session_id"], status=410)
        return {"type": "session_heartbeat"}

    def capabilities(self) -> Json:
        models = [
            {"model_name": model.name, "max_context_length": model.context, "trainable": True, "sampleable": True}
            for model in self.store.models
        ]
        return {"supported_models": models}

    # Training

    def create_model(self, request: Json) -> Json:
        model, lora = self.store.model(request["base_model"]), request.get("lora_config") or {}
        require_within(lora.get("rank", 0), MAX_RANK, "LoRA dimensions")
        settings = {name: value for name, value in lora.items() if value is not None}
        return self._create(request, model, "create_lora_training_client", model.location, **settings)

    def load_weights(self, request: Json) -> Json:
        path, suffix = request["path"], "_with_optimizer" if request.get("optimizer") else ""
        if request.get("model_id"):  # older SDKs load into a client that exists

            async def load(client: TrainingClient) -> Json:
                await getattr(client, f"load_state{suffix}")(str(self.store.folder_of(path)))
                return {"path": path}

            return self._enqueue(request, load)
        base = self.store.model(request["base_model"]).location if request.get("base_model") else None
        folder, method = str(self.store.folder_of(path)), f"create_training_client_from_state{suffix}"
        return self._create(request, self.store.base_of(path), method, folder, base_model=base)

    def get_info(self, request: Json) -> Json:
        model_id = request["model_id"]
        training = self.sessions.training(model_id)
        model, rank = training.model, training.client.result().get_info().lora_rank
        # The SDK's sampler loads its tokenizer by the `model_name` in `model_data`.
        data = {"arch": model.arch, "model_name": model.tokenizer_id, "tokenizer_id": model.tokenizer_id}
        return {"model_id": model_id, "model_name": model.name, "model_data": data, "is_lora": True, "lora_rank": rank}

    def forward(self, request: Json) -> Json:
        return self._enqueue(request, lambda client: client.forward(*batch_from_json(request["forward_input"])))

    def forward_backward(self, request: Json) -> Json:
        def run(client: TrainingClient) -> Awaitable[object]:
            method = client.forward if request.get("forward_only") else client.forward_backward
            return method(*batch_from_json(request["forward_backward_input"]))

        return self._enqueue(request, run if request.get("forward_only") else self._recording_failure(request, run))

    def forward_backward_proto(self, body: bytes) -> Json:
        request = proto.ForwardBackwardRequest.FromString(body)
        method = TrainingClient.forward if request.forward_only else TrainingClient.forward_backward
        ids = {"model_id": request.model_id, "seq_id": request.seq_id or None}

        def run(client: TrainingClient) -> Awaitable[object]:
            return method(client, *batch_from_proto(request))

        return self._enqueue(ids, run if request.forward_only else self._recording_failure(ids, run))

    def optim_step(self, request: Json) -> Json:
        training = self.sessions.training(request["model_id"])

        def step(client: TrainingClient) -> Awaitable[object]:
            adam = adam_params(request)
            failure, training.failure = training.failure, None
            if failure:
                raise SproutError(f"no step was taken, since a backward pass before it failed: {failure}")
            return client.optim_step(adam)

        return self._enqueue(request, step)

    def _recording_failure(self, request: Json, call: Call) -> Call:
        """Wrap a backward pass so that its failure fails the next step: the program may not have read the error."""
        training = self.sessions.training(request["model_id"])

        async def run(client: TrainingClient) -> object:
            try:
                return await call(client)
            except Exception as error:
                training.failure = first_line(error)
                raise

        return run

    def save_weights(self, request: Json) -> Json:
        return self._save(request, partial(TrainingClient.save_state, overwrite=bool(request.get("overwrite"))))

    def save_weights_for_sampler(self, request: Json) -> Json:
        if request.get("path") is not None:
            return self._save(request, TrainingClient.save_weights_for_sampler)
        session, model = self.sessions.of(request["model_id"]), self.sessions.training(request["model_id"]).model

        async def snapshot(client: TrainingClient) -> Json:
            sampler_id = f"{session.id}:sample:{int(request['sampling_session_seq_id'])}"
            sampler = await client.save_weights_and_get_sampling_client_async(kind=request.get("kind") or "snapshot")
            session.use_sampler(sampler_id, Sampler(model, client=sampler))
            return {"sampling_session_id": sampler_id}

        return self._enqueue(request, snapshot)

    def save_weights_external(self, request: Json) -> Json:
        async def refuse(client: TrainingClient) -> None:
            raise SproutError(
                f"save_weights_external is not supported; every save is a PEFT adapter in {self.store.root}"
            )

        return self._enqueue(request, refuse)

    def unload_model(self, request: Json) -> Json:
        model_id = request["model_id"]

        async def unload() -> Json:
            await self.sessions.unload(model_id)
            return {"model_id": model_id}

        return {"request_id": self.sessions.of(model_id).submit(f"{model_id}:unload", unload)}

    def weights_info(self, request: Json) -> Json:
        return self.store.weights_info(request["tinker_path"])

    def _create(self, request: Json, model: HostedModel, method: str, source: str, **settings: object) -> Json:
        """Start creating a training client with the `ServiceClient` method named `method`, unless this is a retry."""
        require_adam(SimpleNamespace(**request.get("optimizer_config") or {}))
        session = self.sessions.of(request["session_id"])
        model_id = f"{session.id}:train:{int(request['model_seq_id'])}"
        create = getattr(self.store.service(model_id), method)
        if model_id not in session.trainings:
            require_within(self.sessions.count_trainings() + 1, MAX_TRAINING_CLIENTS, "training clients")
            loading = asyncio.to_thread(create, source, user_metadata=request.get("user_metadata"), **settings)
            client = asyncio.ensure_future(loading)
            session.trainings[model_id] = Training(model, client, OrderedCalls(client))
            logger.info("Session %s trains %s.", session.id[:8], model.name)

        async def created() -> Json:
            await session.trainings[model_id].client
            return {"model_id": model_id, "path": request.get("path")}

        return {"request_id": session.submit(f"{model_id}:create", created), "model_id": model_id}

    def _save(self, request: Json, method: Callable) -> Json:
        async def save(client: TrainingClient) -> Json:
            name = uuid.uuid4().hex if request.get("path") is None else request["path"]
            saved = await method(client, name, request.get("ttl_seconds"), user_metadata=request.get("user_metadata"))
            logger.info("Saved %s", saved.path)
            return {"path": self.store.path_of(request["model_id"], saved.path)}

        return self._enqueue(request, save)

    def _enqueue(self, request: Json, call: Call) -> Json:
        """Queue `call` on the request's training client, in `seq_id` order."""
        model_id, seq_id = request["model_id"], _seq_id(request)
        start = partial(self.sessions.training(model_id).calls.add, seq_id, call)
        request_id = self.sessions.of(model_id).submit(_request_id(model_id, seq_id), start)
        return {"request_id": request_id, "model_id": model_id}

    # Sampling

    def create_sampling_session(self, request: Json) -> Json:
        session, path = self.sessions.of(request["session_id"]), request.get("model_path")
        model = self.store.base_of(path) if path else self.store.model(request.get("base_model"))
        if request.get("base_model") and self.store.model(request["base_model"]) != model:
            raise RequestError(f"{path} was trained on {model.name}, not on {request['base_model']}")
        source = str(self.store.folder_of(path)) if path else model.location
        load = partial(self.store.service().create_sampling_client, source)
        sampler_id = f"{session.id}:sample:{int(request['sampling_session_seq_id'])}"
        session.samplers.setdefault(sampler_id, Sampler(model, path, load))
        return {"type": "create_sampling_session", "sampling_session_id": sampler_id}

    def sampler_info(self, sampler_id: str) -> Json:
        sampler = self.sessions.sampler(sampler_id)
        return {"sampler_id": sampler_id, "base_model": sampler.model.tokenizer_id, "model_path": sampler.path}

    def asample(self, request: Json) -> Json:
        sampler_id = request.get("sampling_session_id")
        if not sampler_id:
            raise RequestError("a sample needs a sampling_session_id")
        session, sampler = self.sessions.of(sampler_id), self.sessions.sampler(sampler_id)
        count = request.get("num_samples", 1)
        require_within(count, MAX_SAMPLES, "samples")
        options = {name: request[name] for name in _SAMPLE_OPTIONS if request.get(name)}

        async def sample() -> SampleResponse:
            prompt, params = model_input(request["prompt"]), sampling_params(request["sampling_params"])
            async with sampler.lock:
                if sampler.client is None:
                    if sampler.load is None:
                        raise SproutError(
                            f"this sampler was dropped for {MAX_SAMPLERS} that were used since; "
                            "one from save_weights_for_sampler lasts"
                        )
                    sampler.client = await asyncio.to_thread(sampler.load)
                session.use_sampler(sampler_id, sampler)
                return await sampler.client.sample(
                    prompt, count, params, bool(request.get("prompt_logprobs")), **options
                )

        request_id = session.submit(_request_id(sampler_id, _seq_id(request)), sample)
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{index}" for index in range(count)]}


def _seq_id(request: Json) -> int | None:
    return None if request.get("seq_id") is None else int(request["seq_id"])


def _request_id(owner: str, seq_id: int | None) -> str:
    return f"{owner}:{uuid.uuid4().hex if seq_id is None else seq_id}"
