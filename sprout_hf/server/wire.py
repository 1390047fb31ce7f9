"""Tinker's messages to the client's types and back: protobuf since SDK 0.25, and JSON before."""

from dataclasses import asdict, fields, is_dataclass
from types import SimpleNamespace
from typing import cast

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from sprout_hf.client import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    ModelInput,
    SampleResponse,
    SamplingParams,
    TensorData,
)
from sprout_hf.client.hosted import require_adam
from sprout_hf.client.types import EncodedTextChunk
from sprout_hf.errors import SproutError
from sprout_hf.server import limits
from sprout_hf.storage import Json

PROTOBUF = "application/x-protobuf"

Batch = tuple[list[Datum], str, dict[str, float]]  # with its loss and that loss's settings

_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}
_STOP_REASONS = {"stop": proto.STOP_REASON_STOP, "length": proto.STOP_REASON_LENGTH}
_NOT_FLAT = "{} must have one value for each token; several targets at a position are not supported"


def read_batch_request(body: bytes) -> proto.ForwardBackwardRequest:
    return proto.ForwardBackwardRequest.FromString(body)


def batch_from_proto(request: proto.ForwardBackwardRequest) -> Batch:
    def chunk(own: proto.Chunk) -> EncodedTextChunk:
        if not own.HasField("encoded_text"):
            raise SproutError("a model's input can only be text")
        return EncodedTextChunk(np.frombuffer(own.encoded_text.tokens, np.int32).tolist())

    def tensor(name: str, own: proto.Tensor) -> np.ndarray:
        if own.HasField("sparse_csr") or len(own.shape) > 1:
            raise SproutError(_NOT_FLAT.format(name))
        return np.frombuffer(own.dense, _DTYPES[own.dtype])

    limits.require_within(len(request.data), limits.DATUMS, "datums")
    if request.head_losses:
        raise SproutError("head_losses is not supported")
    data = [
        Datum(
            ModelInput(chunks=map(chunk, datum.model_input)),
            {name: tensor(name, own) for name, own in datum.loss_fn_inputs.items()},
        )
        for datum in request.data
    ]
    settings = {name: own.text or own.number for name, own in request.loss_fn_config_v2.items()}
    return data, request.loss_fn, cast(dict[str, float], dict(request.loss_fn_config) | settings)


def batch_from_json(given: Json) -> Batch:
    def tensor(name: str, own: Json) -> TensorData:
        if own.get("sparse_crow_indices") or len(own.get("shape") or ()) > 1:
            raise SproutError(_NOT_FLAT.format(name))
        return TensorData(own["data"], own["dtype"], own.get("shape"))

    limits.require_within(len(given["data"]), limits.DATUMS, "datums")
    data = [
        Datum(
            model_input(datum["model_input"]),
            {name: tensor(name, own) for name, own in datum["loss_fn_inputs"].items()},
        )
        for datum in given["data"]
    ]
    return data, given["loss_fn"], given.get("loss_fn_config") or {}


def model_input(given: Json) -> ModelInput:
    chunks = given["chunks"]
    return ModelInput(
        chunks=(EncodedTextChunk(own.get("tokens", ()), own.get("type", "encoded_text")) for own in chunks)
    )


def adam_params(request: Json) -> AdamParams:
    require_adam(SimpleNamespace(**request.get("optimizer_params") or {}))
    return AdamParams(**_settings(AdamParams, request["adam_params"]))


def sampling_params(given: Json) -> SamplingParams:
    params = SamplingParams(**_settings(SamplingParams, given))
    limits.require_within(0 if isinstance(params.stop, str) else len(params.stop or ()), limits.STOPS, "stops")
    return params


def _settings(cls: type, given: Json) -> Json:
    values = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(values.keys() - {field.name for field in fields(cls)}):
        raise SproutError(f"{unknown[0]} is not supported in {cls.__name__}")
    return values


def as_json(result: object) -> object:
    return asdict(result) if is_dataclass(result) and not isinstance(result, type) else result


def as_proto(result: object) -> bytes | None:
    """None for a result that is JSON in every SDK."""
    if isinstance(result, ForwardBackwardOutput):
        arrays = [own["logprobs"].to_numpy() for own in result.loss_fn_outputs]
        offsets = np.cumsum([0, *(own.nbytes for own in arrays)], dtype=np.int64).tobytes()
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
                stop_reason=_STOP_REASONS[own.stop_reason],
                tokens=np.array(own.tokens, np.int32).tobytes(),
                logprobs=np.array(own.logprobs, np.float32).tobytes(),
            )
            for own in result.sequences
        )
        prompt_logprobs = np.array(result.prompt_logprobs or [], np.float32).tobytes()  # None becomes NaN
        return proto.SampleResponse(sequences=sequences, prompt_logprobs=prompt_logprobs).SerializeToString()
    return None
