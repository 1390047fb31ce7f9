"""Convert between Tinker's JSON or protobuf and the client's types."""

from dataclasses import asdict, fields, is_dataclass
from types import SimpleNamespace
from typing import cast

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tinker.client.types import (
    AdamParams,
    Datum,
    EncodedTextChunk,
    ForwardBackwardOutput,
    ModelInput,
    SampleResponse,
    SamplingParams,
    TensorData,
    require_adam,
)
from sprout_hf.tinker.server.limits import MAX_DATUMS, MAX_STOPS, require_within

PROTOBUF = "application/x-protobuf"

Batch = tuple[list[Datum], str, dict[str, float]]  # the data, loss_fn and loss_fn_config

_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}
_STOP_REASONS = {"stop": proto.STOP_REASON_STOP, "length": proto.STOP_REASON_LENGTH}
_NOT_FLAT = "{} must have one value for each token; several targets at a position are not supported"


def batch_from_proto(request: proto.ForwardBackwardRequest) -> Batch:
    def read_chunk(chunk: proto.Chunk) -> EncodedTextChunk:
        if not chunk.HasField("encoded_text"):
            raise SproutError("a model's input can only be text")
        return EncodedTextChunk(np.frombuffer(chunk.encoded_text.tokens, np.int32).tolist())

    def read_tensor(name: str, tensor: proto.Tensor) -> np.ndarray:
        if tensor.HasField("sparse_csr") or len(tensor.shape) > 1:
            raise SproutError(_NOT_FLAT.format(name))
        if tensor.dtype not in _DTYPES:
            raise SproutError(f"{name} must be float32, int64 or int32")
        return np.frombuffer(tensor.dense, _DTYPES[tensor.dtype])

    require_within(len(request.data), MAX_DATUMS, "datums")
    if request.head_losses:
        raise SproutError("head_losses is not supported")
    data = [
        Datum(
            ModelInput(chunks=map(read_chunk, datum.model_input)),
            {name: read_tensor(name, tensor) for name, tensor in datum.loss_fn_inputs.items()},
        )
        for datum in request.data
    ]
    settings = {name: value.text or value.number for name, value in request.loss_fn_config_v2.items()}
    return data, request.loss_fn, cast(dict[str, float], dict(request.loss_fn_config) | settings)


def batch_from_json(batch: Json) -> Batch:
    def read_tensor(name: str, tensor: Json) -> TensorData:
        if tensor.get("sparse_crow_indices") or len(tensor.get("shape") or ()) > 1:
            raise SproutError(_NOT_FLAT.format(name))
        return TensorData(tensor["data"], tensor["dtype"], tensor.get("shape"))

    require_within(len(batch["data"]), MAX_DATUMS, "datums")
    data = [
        Datum(
            model_input(datum["model_input"]),
            {name: read_tensor(name, tensor) for name, tensor in datum["loss_fn_inputs"].items()},
        )
        for datum in batch["data"]
    ]
    return data, batch["loss_fn"], batch.get("loss_fn_config") or {}


def model_input(body: Json) -> ModelInput:
    chunks = (EncodedTextChunk(chunk.get("tokens", ()), chunk.get("type", "encoded_text")) for chunk in body["chunks"])
    return ModelInput(chunks=chunks)


def adam_params(request: Json) -> AdamParams:
    require_adam(SimpleNamespace(**request.get("optimizer_params") or {}))
    return AdamParams(**_settings(AdamParams, request["adam_params"]))


def sampling_params(body: Json) -> SamplingParams:
    params = SamplingParams(**_settings(SamplingParams, body))
    require_within(0 if isinstance(params.stop, str) else len(params.stop or ()), MAX_STOPS, "stops")
    return params


def _settings(cls: type, body: Json) -> Json:
    """Return the values of `body` that are not null, and reject any that is not a field of the dataclass `cls`."""
    values = {name: value for name, value in body.items() if value is not None}
    unknown = sorted(values.keys() - {field.name for field in fields(cls)})
    if unknown:
        raise SproutError(f"{unknown[0]} is not supported in {cls.__name__}")
    return values


def as_json(result: object) -> object:
    return asdict(result) if is_dataclass(result) and not isinstance(result, type) else result


def as_proto(result: object) -> bytes | None:
    """Serialize `result` as protobuf, or return None if every SDK reads it as JSON."""
    if isinstance(result, ForwardBackwardOutput):
        arrays = [output["logprobs"].to_numpy() for output in result.loss_fn_outputs]
        offsets = np.cumsum([0, *(array.nbytes for array in arrays)], dtype=np.int64).tobytes()
        logprobs = proto.BatchedTensor(
            data=np.concatenate(arrays).tobytes(), offsets=offsets, dtype=proto.DTYPE_FLOAT32
        )
        record = proto.ArrayRecord(fields={"logprobs": logprobs}, num_datums=len(arrays))
        return proto.ForwardBackwardOutput(
            loss_fn_output_type=result.loss_fn_output_type, loss_fn_outputs=[record], metrics=result.metrics
        ).SerializeToString()
    if isinstance(result, SampleResponse):
        sequences = (
            proto.SampledSequence(
                stop_reason=_STOP_REASONS[sequence.stop_reason],
                tokens=np.array(sequence.tokens, np.int32).tobytes(),
                logprobs=np.array(sequence.logprobs, np.float32).tobytes(),
            )
            for sequence in result.sequences
        )
        prompt_logprobs = np.array(result.prompt_logprobs or [], np.float32).tobytes()  # None becomes NaN
        return proto.SampleResponse(sequences=sequences, prompt_logprobs=prompt_logprobs).SerializeToString()
    return None
