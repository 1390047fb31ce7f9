"""Tinker's training API, run in this process with PEFT: no key and no network."""

from sprout_hf.client import types
from sprout_hf.tinker.client.futures import APIFuture
from sprout_hf.tinker.client.sampling import SamplingClient
from sprout_hf.tinker.client.service import ServiceClient
from sprout_hf.tinker.client.training import TrainingClient
from sprout_hf.tinker.client.types import (
    AdamParams,
    Datum,
    EncodedTextChunk,
    ForwardBackwardOutput,
    GetInfoResponse,
    ModelInput,
    OptimStepResponse,
    SampledSequence,
    SampleResponse,
    SamplingParams,
    SaveWeightsResponse,
    TensorData,
)

__all__ = [
    "APIFuture",
    "AdamParams",
    "Datum",
    "EncodedTextChunk",
    "ForwardBackwardOutput",
    "GetInfoResponse",
    "ModelInput",
    "OptimStepResponse",
    "SampleResponse",
    "SampledSequence",
    "SamplingClient",
    "SamplingParams",
    "SaveWeightsResponse",
    "ServiceClient",
    "TensorData",
    "TrainingClient",
    "types",
]
