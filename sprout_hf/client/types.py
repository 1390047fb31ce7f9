"""What goes into the client and what comes out, under Tinker's names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch

from sprout_hf.data.messages import message
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_encoder

_encoder_of = lru_cache(maxsize=4)(load_encoder)


@dataclass(frozen=True)
class EncodedTextChunk:
    tokens: Sequence[int]
    type: Literal["encoded_text"] = "encoded_text"

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, init=False)
class ModelInput:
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
        """The tokens of `text`. With `chat`, it is a user's message, rendered as the recipes render a prompt."""
        encoder = _encoder_of(str(model_name))
        return cls.from_ints(encoder.prompt([message("user", text)]) if chat else encoder.plain_prompt(text)[1:])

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
    data: list[int] | list[float]  # flat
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
    """One sequence. Each of `loss_fn_inputs` has a value for each input token, and the caller shifts the targets."""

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
    grad_clip_norm: float = 0.0  # 0 is no clipping


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | Sequence[int] | None = None  # None: the model's stop tokens; []: never
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1
    top_p: float = 1.0


@dataclass(frozen=True)
class ForwardBackwardOutput:
    loss_fn_outputs: list[dict[str, TensorData]]
    metrics: dict[str, float]
    loss_fn_output_type: str = "ArrayRecord"


@dataclass(frozen=True)
class OptimStepResponse:
    metrics: dict[str, float]


@dataclass(frozen=True)
class SaveWeightsResponse:
    path: str


@dataclass(frozen=True)
class SampledSequence:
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
