"""Gradients, optimizer steps and saved states of one LoRA adapter."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sprout_hf.client.futures import APIFuture, in_thread, queue_for, returns_future
from sprout_hf.client.inputs import read_data
from sprout_hf.client.losses import cross_entropy, find_loss
from sprout_hf.client.sampling import SamplingClient
from sprout_hf.client.types import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    GetInfoResponse,
    OptimStepResponse,
    SaveWeightsResponse,
    TensorData,
)
from sprout_hf.data.encoding import Document
from sprout_hf.engine.forward import micro_batches_of, score, target_logprobs
from sprout_hf.errors import SproutError, blame
from sprout_hf.loading.adapters import name_adapter_base
from sprout_hf.loading.models import context_of
from sprout_hf.outputs import replaceable_folder
from sprout_hf.storage import FORMAT_VERSION, new_folder_name

CustomLoss = Callable[[list[Datum], list[Tensor]], tuple[Tensor, dict[str, float]]]

OPTIMIZER_FILE = "optimizer.safetensors"


class TrainingClient:
    """Get one from `ServiceClient`. Calls take effect in order, and gradients add up until `optim_step`."""

    def __init__(
        self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, root: Path, optimizer_from: Path | None = None
    ) -> None:
        self._model, self._tokenizer, self._queue = model, tokenizer, queue_for(model.device.type)
        self._folder = root / new_folder_name("lora")
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(self._parameters.values())
        if optimizer_from:
            self._load_optimizer(optimizer_from / OPTIMIZER_FILE)

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    def get_info(self) -> GetInfoResponse:
        config = self._model.active_peft_config
        return GetInfoResponse(self._folder.name, config.base_model_name_or_path, config.r)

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
        return self._queue.submit(lambda: self._named_loss(data, loss_fn, config, backward=True))

    def forward_backward_custom(self, data: Sequence[Datum], loss_fn: CustomLoss) -> APIFuture[ForwardBackwardOutput]:
        """`loss_fn(data, logprobs)` returns the loss and a dict of metrics."""
        batch = list(data)
        return self._queue.submit(lambda: self._custom_loss(batch, loss_fn))

    def optim_step(self, adam_params: AdamParams) -> APIFuture[OptimStepResponse]:
        """One step of torch's AdamW, which also clears the gradients."""
        return self._queue.submit(lambda: self._step(adam_params))

    def save_state(self, name: str, *, overwrite: bool = False) -> APIFuture[SaveWeightsResponse]:
        """The adapter and the optimizer. Gradients that no step has used yet are not saved."""
        return self._queue.submit(lambda: self._save("weights", name, overwrite, with_optimizer=True))

    def save_weights_for_sampler(self, name: str) -> APIFuture[SaveWeightsResponse]:
        return self._queue.submit(lambda: self._save("sampler_weights", name, False, with_optimizer=False))

    def save_weights_and_get_sampling_client(self, name: str | None = None) -> SamplingClient:
        """A snapshot in memory, after all earlier calls. With a `name` it is also saved."""

        def snapshot() -> SamplingClient:
            if name is not None:
                self._save("sampler_weights", name, False, with_optimizer=False)
            return SamplingClient(_snapshot(self._model), self._tokenizer)

        return self._queue.submit(snapshot).result()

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

    def _save(self, kind: str, name: str, overwrite: bool, with_optimizer: bool) -> SaveWeightsResponse:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.=+ -]{0,199}", name):
            raise SproutError(f"{name!r} cannot name a checkpoint: use letters, digits and ._-, with no folder")
        target = self._folder / kind / name
        if target.exists() and not overwrite:
            raise SproutError(f"{name} is already saved" + ("; pass overwrite=True" if with_optimizer else ""))
        with replaceable_folder(target, overwrite, inputs=()) as staging, blame(f"cannot save {target}"):
            self._model.save_pretrained(str(staging), save_embedding_layers=False)
            self._tokenizer.save_pretrained(staging)
            name_adapter_base(self._model, staging)
            if with_optimizer:
                states = {name: self._optimizer.state.get(p, {}) for name, p in self._parameters.items()}
                tensors = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
                save_file(tensors, staging / OPTIMIZER_FILE, {"format_version": str(FORMAT_VERSION)})
        return SaveWeightsResponse(str(target))

    def _load_optimizer(self, path: Path) -> None:
        if not path.is_file():
            raise SproutError(f"{path.parent} holds no optimizer: it was not written by save_state")
        with blame(f"cannot load {path}"):
            for label, value in load_file(path).items():
                name, _, key = label.rpartition("/")
                parameter = self._parameters[name]
                self._optimizer.state[parameter][key] = value.to(
                    "cpu" if key == "step" else parameter.device, copy=True
                )


def _output(logprobs: Sequence[Tensor], metrics: dict[str, float]) -> ForwardBackwardOutput:
    return ForwardBackwardOutput([{"logprobs": TensorData.from_torch(own)} for own in logprobs], metrics)


def _snapshot(model: PeftModel) -> PeftModel:
    """A copy of the trained weights, on the original's frozen ones."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    trained = {id(p): torch.nn.Parameter(p.detach().clone()) for p in model.parameters() if p.requires_grad}
    return copy.deepcopy(model, trained | {id(item): item for item in (*frozen, *model.buffers(), model.config)})
