"""The training client, which trains one LoRA adapter."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sprout_hf.engine.forward import micro_batches_of, score, target_logprobs
from sprout_hf.errors import SproutError, as_sprout_error, first_line
from sprout_hf.loading.inspection import context_length
from sprout_hf.tinker.client.checkpoints import (
    Metadata,
    load_adapter,
    read_optimizer,
    require_name,
    save_adapter,
    save_optimizer,
)
from sprout_hf.tinker.client.futures import APIFuture, Created, in_thread, queue_for, returns_future
from sprout_hf.tinker.client.losses import cross_entropy, find_loss
from sprout_hf.tinker.client.sampling import SamplingClient
from sprout_hf.tinker.client.types import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    GetInfoResponse,
    ModelData,
    OptimStepResponse,
    SaveWeightsResponse,
    TensorData,
    read_data,
    require_adam,
    warn_of_ttl,
)
from sprout_hf.tokenization.sequences import TokenSequence
from sprout_hf.utils.outputs import replaceable_folder

CustomLoss = Callable[[list[Datum], list[Tensor]], tuple[Tensor, dict[str, float]]]


class TrainingClient(Created):
    """Trains one LoRA adapter. Calls run in order, and gradients accumulate until `optim_step`.

    Get one from `ServiceClient.create_lora_training_client` or `ServiceClient.create_training_client_from_state`.

    Args:
        model: The PEFT model to train, already on its device.
        tokenizer: The model's tokenizer.
        folder: Where checkpoints are saved. Its name is the client's `model_id`.
        create_sampling_client: A function that opens a sampling client from a path.
        user_metadata: Metadata that is saved with every checkpoint.

    Example:
        >>> trainer = ServiceClient().create_lora_training_client("sprout-nano", rank=8)
        >>> tokens = trainer.get_tokenizer().encode("Once upon a time")
        >>> inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
        >>> output = trainer.forward_backward([Datum(ModelInput.from_ints(tokens[:-1]), inputs)], "cross_entropy")
        >>> step = trainer.optim_step(AdamParams(learning_rate=1e-3)).result()
        >>> loss = output.result().metrics["loss:sum"]
    """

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
        model_data = ModelData(self._model.config.model_type, base, base)
        return GetInfoResponse(self.model_id, base, config.r, model_data=model_data)

    def forward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Mapping[str, float] | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Compute the loss and the log-probabilities, without changing the gradients."""
        data, config = list(data), dict(loss_fn_config or {})
        return self._queue.submit(lambda: self._named_loss(data, loss_fn, config, backward=False))

    def forward_backward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Mapping[str, float] | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Compute the built-in loss named `loss_fn`, and accumulate its gradient."""
        data, config = list(data), dict(loss_fn_config or {})
        future = self._queue.submit(lambda: self._named_loss(data, loss_fn, config, backward=True))
        self._backward_calls.append(future)
        return future

    def forward_backward_custom(
        self, data: Sequence[Datum], loss_fn: CustomLoss, *, loss_type_input: str | None = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Accumulate the gradient of `loss_fn(data, logprobs)`, which returns a loss and a dict of metrics."""
        if loss_type_input not in (None, "logprobs"):
            raise SproutError(f"loss_type_input can only be 'logprobs', not {loss_type_input!r}")
        batch = list(data)
        future = self._queue.submit(lambda: self._custom_loss(batch, loss_fn))
        self._backward_calls.append(future)
        return future

    def optim_step(
        self, optim_params: AdamParams | None = None, *, adam_params: AdamParams | None = None
    ) -> APIFuture[OptimStepResponse]:
        """Take one AdamW step and clear the gradients."""
        adam = optim_params or adam_params
        if adam is None or (optim_params and adam_params):
            raise SproutError("give optim_params or adam_params, and not both")
        require_adam(adam)
        calls = [(future, future.seen) for future in self._backward_calls]
        self._backward_calls = []

        def step() -> OptimStepResponse:
            has_gradient = any(parameter.grad is not None for parameter in self._parameters.values())
            # A failed backward pass blocks the step, unless the caller had read its error and there is a gradient.
            for future, seen in calls:
                error = None if future.cancelled() else future.exception()
                if error and not (seen and has_gradient):
                    raise SproutError(f"no step was taken, since a backward pass before it failed: {first_line(error)}")
            return self._step(adam)

        return self._queue.submit(step)

    def save_state(
        self, name: str, ttl_seconds: int | None = None, overwrite: bool = False, user_metadata: Metadata = None
    ) -> APIFuture[SaveWeightsResponse]:
        """Save the adapter and the optimizer state, but not the gradients that no step has used yet."""
        warn_of_ttl(ttl_seconds)
        return self._queue.submit(lambda: self._save("weights", name, overwrite, user_metadata))

    def load_state(self, path: str) -> APIFuture[None]:
        """Load an adapter with the same base, rank and target modules, and reset the optimizer."""
        return self._queue.submit(lambda: self._load(Path(path), with_optimizer=False))

    def load_state_with_optimizer(self, path: str) -> APIFuture[None]:
        """Load the adapter and the optimizer state that `save_state` wrote."""
        return self._queue.submit(lambda: self._load(Path(path), with_optimizer=True))

    def save_weights_for_sampler(
        self, name: str, ttl_seconds: int | None = None, user_metadata: Metadata = None
    ) -> APIFuture[SaveWeightsResponse]:
        """Save the adapter without the optimizer state."""
        warn_of_ttl(ttl_seconds)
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
        """Wait for earlier calls, then return a sampler on a copy of the weights. A `name` also saves the copy.

        That save replaces any earlier sampler weights of the same name.
        """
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
        return read_data(data, names, self._model.config.vocab_size, context_length(self._model.config))

    def _named_loss(
        self, data: list[Datum], name: str, config: Mapping[str, float] | None, backward: bool
    ) -> ForwardBackwardOutput:
        loss, names = find_loss(name, config)
        sequences, inputs = self._read(data, names)
        logprobs = self._backward(sequences, loss, inputs) if backward else self._score(sequences)
        total = sum(loss(p, **values).item() for p, values in zip(logprobs, inputs, strict=True))
        return _output(logprobs, {"loss:sum": total})

    def _custom_loss(self, data: list[Datum], loss_fn: CustomLoss) -> ForwardBackwardOutput:
        """Run a custom loss, which may couple the datums and so cannot be computed for each micro-batch.

        Its gradient with respect to the log-probabilities is taken first. A second pass then backpropagates that
        gradient through the model, as the weights of a cross-entropy.
        """
        sequences, _ = self._read(data, [])
        logprobs = [p.clone().requires_grad_() for p in self._score(sequences)]
        loss, metrics = loss_fn(data, logprobs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not loss.isfinite():
            raise SproutError("a custom loss must be one finite number that is computed from the logprobs")
        output = _output(logprobs, {"loss:sum": loss.item(), **metrics})
        grad_outputs = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        self._backward(sequences, cross_entropy, [{"weights": -grad} for grad in grad_outputs])
        return output

    def _score(self, sequences: list[TokenSequence]) -> list[Tensor]:
        return [logprobs.cpu() for logprobs in score(self._model, sequences)]

    def _backward(
        self, sequences: list[TokenSequence], loss: Callable[..., Tensor], inputs: list[dict[str, Tensor]]
    ) -> list[Tensor]:
        """Accumulate the gradient of `loss`, or on an error none of it, and return the log-probabilities."""
        parameters = list(self._parameters.values())
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        results: dict[int, Tensor] = {}
        for indices in micro_batches_of(self._model, sequences):
            logprobs = dict(zip(indices, target_logprobs(self._model, [sequences[i] for i in indices]), strict=True))
            total = sum(loss(p.cpu(), **inputs[index]) for index, p in logprobs.items())
            torch._foreach_add_(gradients, torch.autograd.grad(total, parameters, materialize_grads=True))  # type: ignore[arg-type]
            results |= {index: p.detach().cpu() for index, p in logprobs.items()}
        if not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite():
            raise SproutError("the gradient is not finite, so none of it was added")
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return [results[index] for index in range(len(sequences))]

    def _step(self, adam: AdamParams) -> OptimStepResponse:
        values = (adam.learning_rate, adam.eps, adam.weight_decay, adam.grad_clip_norm)
        if not all(0 <= value < math.inf for value in values) or not (0 <= adam.beta1 < 1 and 0 <= adam.beta2 < 1):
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
    return ForwardBackwardOutput([{"logprobs": TensorData.from_torch(p)} for p in logprobs], metrics)


def _snapshot(model: PeftModel) -> PeftModel:
    """Return a copy of `model` that has its own trainable weights and shares the frozen ones."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    trained = {id(p): torch.nn.Parameter(p.detach().clone()) for p in model.parameters() if p.requires_grad}
    return copy.deepcopy(model, trained | {id(item): item for item in (*frozen, *model.buffers(), model.config)})
