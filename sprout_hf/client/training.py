"""One LoRA adapter in training: Tinker's losses, gradients, optimizer steps and saved states."""

import copy
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import lasting_name
from sprout_hf.client.futures import APIFuture, Created, in_thread, queue_for, returns_future
from sprout_hf.client.sampling import SamplingClient
from sprout_hf.client.types import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    GetInfoResponse,
    ModelData,
    OptimStepResponse,
    SaveWeightsResponse,
    TensorData,
    note_unused,
    read_data,
    require_adam,
)
from sprout_hf.data.tokenization import TokenSequence
from sprout_hf.engine.forward import micro_batches_of, score, target_logprobs
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.loading.adapters import adapter_config, base_of, name_adapter_base
from sprout_hf.loading.models import context_of
from sprout_hf.storage import FORMAT_VERSION, replaceable_folder, write_json

Metadata = Mapping[str, object] | None

METADATA_FILE = "user_metadata.json"
_OPTIMIZER_FILE = "optimizer.safetensors"

CustomLoss = Callable[[list[Datum], list[Tensor]], tuple[Tensor, dict[str, float]]]


def cross_entropy(p: Tensor, /, weights: Tensor) -> Tensor:
    return -(weights * p).sum()


def importance_sampling(p: Tensor, /, logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -(_ratio(p, logprobs, advantages) * advantages).sum()


def ppo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    return _clipped(_ratio(p, logprobs, advantages), advantages, clip_low_threshold, clip_high_threshold)


def gspo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    sequence_ratio_mask: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    ratio = (((p - logprobs) * sequence_ratio_mask).sum() / sequence_ratio_mask.sum().clamp(min=1)).exp()
    return _clipped(ratio, advantages, clip_low_threshold, clip_high_threshold)


def cispo(
    p: Tensor,
    /,
    logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.0,
    clip_high_threshold: float = 4.0,
) -> Tensor:
    clipped = _ratio(p, logprobs, advantages).clamp(clip_low_threshold, clip_high_threshold)
    return -(clipped.detach() * p * advantages).sum()


def dro(p: Tensor, /, logprobs: Tensor, advantages: Tensor, *, beta: float = 0.05) -> Tensor:
    return -(p * advantages - beta / 2 * (p - logprobs).square()).sum()


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages).sum()


def _ratio(p: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    # Where there is no advantage, `logprobs` is often a filler, whose ratio could overflow and make 0 x inf.
    return torch.where(advantages == 0, 0, p - logprobs).exp()


_LOSSES: dict[str, Callable[..., Tensor]] = {
    loss.__name__: loss for loss in (cross_entropy, importance_sampling, ppo, gspo, cispo, dro)
}


def find_loss(name: str, config: Mapping[str, float] | None) -> tuple[Callable[..., Tensor], list[str]]:
    """The loss with its settings applied, and the names of the inputs that it needs."""
    if name == "stable_reinforce":
        raise SproutError("stable_reinforce runs only on Tinker's own service; set loss_fn to importance_sampling")
    if not isinstance(name, str) or name not in _LOSSES:
        raise SproutError(f"unknown loss {name!r}; choose among {', '.join(_LOSSES)}, or use forward_backward_custom")
    parameters = inspect.signature(_LOSSES[name]).parameters.values()
    settings = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    for key, value in (config or {}).items():
        if key not in settings:
            raise SproutError(f"{name} has no setting {key!r}; it takes {', '.join(settings) or 'none'}")
        if not isinstance(value, int | float) or math.isnan(value):
            raise SproutError(f"{key} must be a number, not {value!r}")
    inputs = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return partial(_LOSSES[name], **config or {}), inputs


def require_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.=+ -]{0,199}", name):
        raise SproutError(f"{name!r} cannot name a checkpoint: use letters, digits and ._-, with no folder")
    return name


def save_adapter(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, folder: Path, of_run: Metadata, of_checkpoint: Metadata
) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)
    tokenizer.save_pretrained(folder)
    name_adapter_base(model, folder)
    if of_run or of_checkpoint:
        write_json(folder / METADATA_FILE, {"run": of_run, "checkpoint": of_checkpoint})


def load_adapter(model: PeftModel, folder: Path) -> None:
    """Whole, or not at all."""
    if (config := adapter_config(folder)) is None:
        raise SproutError(f"{folder} is not a saved adapter")
    with as_sprout_error(f"cannot load {folder}"):
        saved, own = (
            load_file(folder / "adapter_model.safetensors"),
            get_peft_model_state_dict(model, save_embedding_layers=False),
        )
    if (base := base_of(folder, config)) != model.get_base_model().name_or_path:
        raise SproutError(
            f"{folder.name} has another base than this client, {lasting_name(base)}; "
            "open it with create_training_client_from_state"
        )
    if {name: value.shape for name, value in saved.items()} != {name: value.shape for name, value in own.items()}:
        raise SproutError(f"{folder.name} has another rank or other targets than this client")
    set_peft_model_state_dict(model, saved)


def save_optimizer(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], folder: Path) -> None:
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in parameters.items()}
    tensors = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
    save_file(tensors, folder / _OPTIMIZER_FILE, {"format_version": str(FORMAT_VERSION)})


def read_optimizer(folder: Path, parameters: Mapping[str, Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    if not (path := folder / _OPTIMIZER_FILE).is_file():
        raise SproutError(f"{folder} holds no optimizer: it was not written by save_state")
    state: dict[Tensor, dict[str, Tensor]] = {}
    with as_sprout_error(f"cannot load {path}"):
        for label, value in load_file(path).items():
            name, _, key = label.rpartition("/")
            device = "cpu" if key == "step" else parameters[name].device
            state.setdefault(parameters[name], {})[key] = value.to(device, copy=True)
    return state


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

    def _read(self, data: Sequence[Datum], names: Sequence[str]) -> tuple[list[TokenSequence], list[dict[str, Tensor]]]:
        return read_data(data, names, self._model.config.vocab_size, context_of(self._model.config))

    def _named_loss(
        self, data: list[Datum], name: str, config: Mapping[str, float] | None, backward: bool
    ) -> ForwardBackwardOutput:
        loss, names = find_loss(name, config)
        sequences, inputs = self._read(data, names)
        logprobs = self._backward(sequences, loss, inputs) if backward else self._score(sequences)
        total = sum(loss(own, **values).item() for own, values in zip(logprobs, inputs, strict=True))
        return _output(logprobs, {"loss:sum": total})

    def _custom_loss(self, data: list[Datum], loss_fn: CustomLoss) -> ForwardBackwardOutput:
        """The loss may couple all of the data, so its gradient is taken first, then sent through each micro-batch."""
        sequences, _ = self._read(data, [])
        logprobs = [own.clone().requires_grad_() for own in self._score(sequences)]
        loss, metrics = loss_fn(data, logprobs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not loss.isfinite():
            raise SproutError("a custom loss must be one finite number that is computed from the logprobs")
        output = _output(logprobs, {"loss:sum": loss.item(), **metrics})
        grad_output = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        self._backward(sequences, cross_entropy, [{"weights": -slope} for slope in grad_output])
        return output

    def _score(self, sequences: list[TokenSequence]) -> list[Tensor]:
        return [own.cpu() for own in score(self._model, sequences)]

    def _backward(
        self, sequences: list[TokenSequence], loss: Callable[..., Tensor], inputs: list[dict[str, Tensor]]
    ) -> list[Tensor]:
        """Add the gradient of `loss`, whole or not at all, and return the log-probabilities."""
        parameters = list(self._parameters.values())
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        results: dict[int, Tensor] = {}
        for group in micro_batches_of(self._model, sequences):
            logprobs = dict(zip(group, target_logprobs(self._model, [sequences[i] for i in group]), strict=True))
            total = sum(loss(own.cpu(), **inputs[index]) for index, own in logprobs.items())
            torch._foreach_add_(sums, torch.autograd.grad(total, parameters, materialize_grads=True))  # type: ignore[arg-type]
            results |= {index: own.detach().cpu() for index, own in logprobs.items()}
        if not torch.nn.utils.get_total_norm(sums, math.inf).isfinite():
            raise SproutError("the gradient is not finite, so none of it was added")
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return [results[index] for index in range(len(sequences))]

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
        with replaceable_folder(target, overwrite, inputs=()) as staging, as_sprout_error(f"cannot save {name}"):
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
