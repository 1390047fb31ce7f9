"""Gradients, optimizer steps and saved states of one LoRA adapter."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sprout_hf.client.futures import APIFuture, Created, in_thread, queue_for, returns_future
from sprout_hf.client.hosted import note_unused, require_adam
from sprout_hf.client.inputs import read_data
from sprout_hf.client.losses import cross_entropy, find_loss
from sprout_hf.client.sampling import SamplingClient
from sprout_hf.client.states import Metadata, load_adapter, read_optimizer, require_name, save_adapter, save_optimizer
from sprout_hf.client.types import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    GetInfoResponse,
    ModelData,
    OptimStepResponse,
    SaveWeightsResponse,
    TensorData,
)
from sprout_hf.data.encoding import Document
from sprout_hf.engine.forward import micro_batches_of, score, target_logprobs
from sprout_hf.errors import SproutError, blame, first_line
from sprout_hf.loading.models import context_of
from sprout_hf.outputs import replaceable_folder

CustomLoss = Callable[[list[Datum], list[Tensor]], tuple[Tensor, dict[str, float]]]


class TrainingClient(Created):
    """Get one from `ServiceClient`. Calls take effect in order, and gradients add up until `optim_step`."""

    def __init__(
        self,
        model: PeftModel,
        tokenizer: PreTrainedTokenizerBase,
        folder: Path,
        create_sampling_client: Callable[[str], SamplingClient],
        user_metadata: Metadata = None,
    ) -> None:
        self._model, self._tokenizer, self._queue = model, tokenizer, queue_for(model.device.type)
        self._folder, self._create_sampling_client, self._metadata = folder, create_sampling_client, user_metadata
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(self._parameters.values())
        self._backward_calls: list[APIFuture] = []  # since the last step
        self.model_id = folder.name

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    def get_info(self) -> GetInfoResponse:
        config = self._model.active_peft_config
        base = str(config.base_model_name_or_path)
        return GetInfoResponse(
            self.model_id, base, config.r, True, ModelData(self._model.config.model_type, base, base)
        )

    def forward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Mapping[str, float] | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """The loss and log-probabilities. Gradients are left as they are."""
        data, config = list(data), dict(loss_fn_config or {})
        return self._queue.submit(lambda: self._named_loss(data, loss_fn, config, backward=False))

    def forward_backward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Mapping[str, float] | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        data, config = list(data), dict(loss_fn_config or {})
        self._backward_calls.append(future := self._queue.submit(lambda: self._named_loss(data, loss_fn, config, True)))
        return future

    def forward_backward_custom(
        self, data: Sequence[Datum], loss_fn: CustomLoss, *, loss_type_input: str | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """`loss_fn(data, logprobs)` returns the loss and a dict of metrics."""
        if loss_type_input not in (None, "logprobs"):
            raise SproutError(f"loss_type_input can only be 'logprobs', not {loss_type_input!r}")
        batch = list(data)
        self._backward_calls.append(future := self._queue.submit(lambda: self._custom_loss(batch, loss_fn)))
        return future

    def optim_step(
        self, optim_params: AdamParams | None = None, *, adam_params: AdamParams | None = None
    ) -> APIFuture[OptimStepResponse]:
        """One step of torch's AdamW, which also clears the gradients."""
        if (optim_params and adam_params) or (adam := optim_params or adam_params) is None:
            raise SproutError("give optim_params or adam_params, and not both")
        require_adam(adam)
        calls, self._backward_calls = [(own, own.seen) for own in self._backward_calls], []

        def step() -> OptimStepResponse:
            has_gradient = any(parameter.grad is not None for parameter in self._parameters.values())
            for future, seen in calls:  # a caller who saw one fail, and still asks for this step, means it
                if not future.cancelled() and (error := future.exception()) and not (seen and has_gradient):
                    raise SproutError(f"no step was taken, since a backward pass before it failed: {first_line(error)}")
            return self._step(adam)

        return self._queue.submit(step)

    def save_state(
        self, name: str, ttl_seconds: int | None = None, overwrite: bool = False, user_metadata: Metadata = None
    ) -> APIFuture[SaveWeightsResponse]:
        """The adapter and the optimizer. Gradients that no step has used yet are not saved."""
        note_unused(ttl_seconds=ttl_seconds)
        return self._queue.submit(lambda: self._save("weights", name, overwrite, user_metadata))

    def load_state(self, path: str) -> APIFuture[None]:
        """The weights of an adapter like this one. The optimizer starts anew."""
        return self._queue.submit(lambda: self._load(Path(path), with_optimizer=False))

    def load_state_with_optimizer(self, path: str) -> APIFuture[None]:
        return self._queue.submit(lambda: self._load(Path(path), with_optimizer=True))

    def save_weights_for_sampler(
        self, name: str, ttl_seconds: int | None = None, user_metadata: Metadata = None
    ) -> APIFuture[SaveWeightsResponse]:
        note_unused(ttl_seconds=ttl_seconds)
        return self._queue.submit(lambda: self._save("sampler_weights", name, False, user_metadata))

    def create_sampling_client(
        self, model_path: str, retry_config: object = None, record_stability_info: bool = False
    ) -> SamplingClient:
        return self._create_sampling_client(model_path)

    def save_weights_and_get_sampling_client(
        self,
        name: str | None = None,
        retry_config: object = None,
        record_stability_info: bool = False,
        kind: str = "snapshot",
    ) -> SamplingClient:
        """A snapshot in memory, after all earlier calls. With a `name` it is also saved, over any of that name."""
        if kind != "snapshot":
            raise SproutError(f"a sampler of the kind {kind!r} is not supported, only a snapshot")

        def snapshot() -> SamplingClient:
            if name is not None:
                self._save("sampler_weights", name, True, None)
            return SamplingClient(_snapshot(self._model), self._tokenizer, self.get_info().model_name)

        return self._queue.submit(snapshot).result()

    get_info_async = returns_future(get_info)
    load_state_async = returns_future(load_state)
    load_state_with_optimizer_async = returns_future(load_state_with_optimizer)
    create_sampling_client_async = in_thread(create_sampling_client)
    forward_async = returns_future(forward)
    forward_backward_async = returns_future(forward_backward)
    forward_backward_custom_async = returns_future(forward_backward_custom)
    optim_step_async = returns_future(optim_step)
    save_state_async = returns_future(save_state)
    save_weights_for_sampler_async = returns_future(save_weights_for_sampler)
    save_weights_and_get_sampling_client_async = in_thread(save_weights_and_get_sampling_client)

    def _read(self, data: Sequence[Datum], names: Sequence[str]) -> tuple[list[Document], list[dict[str, Tensor]]]:
        return read_data(data, names, self._model.config.vocab_size, context_of(self._model.config))

    def _named_loss(
        self, data: list[Datum], name: str, config: Mapping[str, float] | None, backward: bool
    ) -> ForwardBackwardOutput:
        loss, names = find_loss(name, config)
        documents, inputs = self._read(data, names)
        logprobs = self._backward(documents, loss, inputs) if backward else self._score(documents)
        total = sum(loss(own, **values).item() for own, values in zip(logprobs, inputs, strict=True))
        return _output(logprobs, {"loss:sum": total})

    def _custom_loss(self, data: list[Datum], loss_fn: CustomLoss) -> ForwardBackwardOutput:
        """The loss may couple all of the data, so its gradient is taken first, then sent through each micro-batch."""
        documents, _ = self._read(data, [])
        logprobs = [own.clone().requires_grad_() for own in self._score(documents)]
        loss, metrics = loss_fn(data, logprobs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not loss.isfinite():
            raise SproutError("a custom loss must be one finite number that is computed from the logprobs")
        output = _output(logprobs, {"loss:sum": loss.item(), **metrics})
        slopes = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        self._backward(documents, cross_entropy, [{"weights": -slope} for slope in slopes])
        return output

    def _score(self, documents: list[Document]) -> list[Tensor]:
        return [own.cpu() for own in score(self._model, documents)]

    def _backward(
        self, documents: list[Document], loss: Callable[..., Tensor], inputs: list[dict[str, Tensor]]
    ) -> list[Tensor]:
        """Add the gradient of `loss`, whole or not at all, and return the log-probabilities."""
        parameters = list(self._parameters.values())
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        results: dict[int, Tensor] = {}
        for group in micro_batches_of(self._model, documents):
            logprobs = dict(zip(group, target_logprobs(self._model, [documents[i] for i in group]), strict=True))
            total = sum(loss(own.cpu(), **inputs[index]) for index, own in logprobs.items())
            torch._foreach_add_(sums, torch.autograd.grad(total, parameters, materialize_grads=True))  # type: ignore[arg-type]
            results |= {index: own.detach().cpu() for index, own in logprobs.items()}
        if not torch.nn.utils.get_total_norm(sums, math.inf).isfinite():
            raise SproutError("the gradient is not finite, so none of it was added")
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return [results[index] for index in range(len(documents))]

    def _step(self, adam: AdamParams) -> OptimStepResponse:
        sizes = (adam.learning_rate, adam.eps, adam.weight_decay, adam.grad_clip_norm)
        if not all(0 <= size < math.inf for size in sizes) or not (0 <= adam.beta1 < 1 and 0 <= adam.beta2 < 1):
            raise SproutError(f"Adam's settings must be finite and not negative, with betas below 1: {adam}")
        if not adam.eps:
            raise SproutError("eps must be above 0, since LoRA's first gradients are exactly 0")
        self._optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), adam.grad_clip_norm or math.inf)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return OptimStepResponse({"grad_norm": norm.item()})

    def _save(self, kind: str, name: str, overwrite: bool, metadata: Metadata) -> SaveWeightsResponse:
        target = self._folder / kind / require_name(name)
        if target.exists() and not overwrite:
            raise SproutError(f"{name} is already saved" + ("; pass overwrite=True" if kind == "weights" else ""))
        with replaceable_folder(target, overwrite, inputs=()) as staging, blame(f"cannot save {name}"):
            save_adapter(self._model, self._tokenizer, staging, self._metadata, metadata)
            if kind == "weights":
                save_optimizer(self._optimizer, self._parameters, staging)
        return SaveWeightsResponse(str(target))

    def _load(self, folder: Path, with_optimizer: bool) -> None:
        state = read_optimizer(folder, self._parameters) if with_optimizer else {}
        load_adapter(self._model, folder)
        self._optimizer.zero_grad()
        self._optimizer.state = defaultdict(dict, state)


def _output(logprobs: Sequence[Tensor], metrics: dict[str, float]) -> ForwardBackwardOutput:
    return ForwardBackwardOutput([{"logprobs": TensorData.from_torch(own)} for own in logprobs], metrics)


def _snapshot(model: PeftModel) -> PeftModel:
    """A copy of the trained weights, on the original's frozen ones."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    trained = {id(p): torch.nn.Parameter(p.detach().clone()) for p in model.parameters() if p.requires_grad}
    return copy.deepcopy(model, trained | {id(item): item for item in (*frozen, *model.buffers(), model.config)})
