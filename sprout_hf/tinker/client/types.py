"""The client's inputs and results, under Tinker's names, and the checks of what a caller sends."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_row_tokenizer
from sprout_hf.tokenization.rows import message
from sprout_hf.tokenization.sequences import TokenSequence

logger = logging.getLogger(__name__)

_row_tokenizer_of = lru_cache(maxsize=4)(load_row_tokenizer)


@dataclass(frozen=True)
class EncodedTextChunk:
    tokens: Sequence[int]
    type: Literal["encoded_text"] = "encoded_text"

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, init=False)
class ModelInput:
    """An immutable sequence of token ids."""

    tokens: tuple[int, ...]

    def __init__(self, tokens: Iterable[int] = (), *, chunks: Iterable[EncodedTextChunk] = ()) -> None:
        ids = list(tokens)
        for chunk in chunks:
            if chunk.type != "encoded_text":
                raise SproutError(f"a model's input can only be text, not {chunk.type}")
            ids += chunk.tokens
        object.__setattr__(self, "tokens", tuple(ids))

    @classmethod
    def empty(cls) -> "ModelInput":
        return cls()

    @classmethod
    def from_ints(cls, tokens: Iterable[int]) -> "ModelInput":
        return cls(tuple(tokens.tolist() if isinstance(tokens, np.ndarray | torch.Tensor) else tokens))

    @classmethod
    def from_text(cls, text: str, model_name: str, *, chat: bool = False) -> "ModelInput":
        """Tokenize `text`. With `chat`, render it as a user's message, as the recipes render a prompt."""
        row_tokenizer = _row_tokenizer_of(str(model_name))
        if chat:
            return cls.from_ints(row_tokenizer.prompt([message("user", text)]))
        return cls.from_ints(row_tokenizer.plain_prompt(text)[1:])  # without the leading BOS or separator

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def chunks(self) -> list[EncodedTextChunk]:
        return [EncodedTextChunk(self.to_ints())] if self.tokens else []

    def append(self, chunk: EncodedTextChunk) -> "ModelInput":
        return ModelInput(self.tokens, chunks=[chunk])

    def to_ints(self) -> list[int]:
        return list(self.tokens)

    def append_int(self, token: int) -> "ModelInput":
        return ModelInput((*self.tokens, token))


@dataclass(frozen=True)
class TensorData:
    """An array, held as a flat list with its dtype and shape."""

    data: list[int] | list[float]
    dtype: Literal["int64", "float32"]
    shape: list[int] | None = None

    def __post_init__(self) -> None:
        if self.dtype not in ("int64", "float32"):
            raise SproutError(f"dtype must be 'int64' or 'float32', not {self.dtype!r}")

    @classmethod
    def from_numpy(cls, array: np.ndarray) -> "TensorData":
        return cls(array.ravel().tolist(), "float32" if array.dtype.kind == "f" else "int64", list(array.shape))

    @classmethod
    def from_torch(cls, tensor: torch.Tensor) -> "TensorData":
        return cls.from_numpy((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True))

    def to_numpy(self) -> np.ndarray:
        return np.array(self.data, self.dtype).reshape(-1 if self.shape is None else self.shape)

    def to_torch(self) -> torch.Tensor:
        return torch.from_numpy(self.to_numpy())

    def tolist(self) -> list:
        return self.to_numpy().tolist()


@dataclass(frozen=True)
class Datum:
    """One training sequence. Each of `loss_fn_inputs` has one value per input token; the caller shifts the targets."""

    model_input: ModelInput
    loss_fn_inputs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        converted = {key: _as_tensor_data(key, value) for key, value in self.loss_fn_inputs.items()}
        object.__setattr__(self, "loss_fn_inputs", converted)


def _as_tensor_data(key: str, value: Any) -> TensorData:
    if isinstance(value, torch.Tensor):
        return TensorData.from_torch(value)
    if isinstance(value, list | tuple) and key in ("weights", "logprobs", "advantages", "sequence_ratio_mask"):
        value = np.array(value, np.float32)
    return value if hasattr(value, "to_numpy") else TensorData.from_numpy(np.asarray(value))


@dataclass(frozen=True)
class AdamParams:
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 turns clipping off


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | Sequence[int] | None = None  # None uses the model's stop tokens, and [] uses none
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1
    top_p: float = 1.0


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The `"logprobs"` of each datum's targets, and the total loss as `metrics["loss:sum"]`."""

    loss_fn_outputs: list[dict[str, TensorData]]
    metrics: dict[str, float]
    loss_fn_output_type: str = "ArrayRecord"


@dataclass(frozen=True)
class OptimStepResponse:
    """Holds the gradient's norm before clipping, as `metrics["grad_norm"]`."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class SaveWeightsResponse:
    path: str


@dataclass(frozen=True)
class SampledSequence:
    """One completion, without its prompt."""

    tokens: list[int]
    logprobs: list[float]
    stop_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class SampleResponse:
    sequences: list[SampledSequence]
    prompt_logprobs: list[float | None] | None = None


@dataclass(frozen=True)
class ModelData:
    arch: str
    model_name: str
    tokenizer_id: str


@dataclass(frozen=True)
class GetInfoResponse:
    model_id: str
    model_name: str
    lora_rank: int
    is_lora: bool = True
    model_data: ModelData | None = None


def token_ids(values: ArrayLike, vocab_size: int, what: str) -> np.ndarray:
    """Return `values` as checked int64 token ids. `what` names them in an error."""
    ids = np.asarray(values)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise SproutError(f"{what} must be a flat list of one or more whole numbers")
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise SproutError(f"{what} has the id {outside[0]}, outside the vocabulary of {vocab_size}")
    return ids.astype(np.int64)


def read_data(
    data: Sequence[Datum], names: Sequence[str], vocab_size: int, context: int
) -> tuple[list[TokenSequence], list[dict[str, torch.Tensor]]]:
    """Check each datum. Return its token sequence, scored at every position, and its loss inputs in `names`."""
    if not data:
        raise SproutError("data is empty")
    sequences, inputs = [], []
    for index, datum in enumerate(data):
        ids = token_ids(datum.model_input.to_ints(), vocab_size, f"datum {index}: model_input")
        if len(ids) > context:
            raise SproutError(f"datum {index}: model_input has {len(ids)} tokens, beyond the context of {context}")
        arrays = {}
        for name in ("target_tokens", *names):
            if name not in datum.loss_fn_inputs:
                raise SproutError(f"datum {index}: loss_fn_inputs has no {name!r}")
            array = arrays[name] = datum.loss_fn_inputs[name].to_numpy()
            if array.shape != ids.shape:
                raise SproutError(f"datum {index}: {name} has shape {list(array.shape)}, for {len(ids)} input tokens")
            if not np.isfinite(array).all():
                raise SproutError(f"datum {index}: {name} holds NaN or infinity")
        targets = token_ids(arrays.pop("target_tokens"), vocab_size, f"datum {index}: target_tokens")
        sequences.append(TokenSequence(ids, targets, np.ones(len(ids), np.float32)))
        inputs.append({name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()})
    return sequences, inputs


def warn_of_ttl(ttl_seconds: int | None) -> None:
    if ttl_seconds is not None:
        _warn_once("Note: ttl_seconds has no effect: saved weights stay until you delete them.")


@cache
def _warn_once(text: str) -> None:
    logger.warning(text)


def reject_unsupported(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None and value != 0:
            raise SproutError(f"{name} is not supported")


def require_adam(optimizer: object) -> None:
    """Reject an optimizer config, or a step's parameters, whose `type` names one of Tinker's other optimizers."""
    kind = getattr(optimizer, "type", "adamw")
    if kind != "adamw":
        raise SproutError(f"the optimizer {kind} is not supported; use AdamParams")
