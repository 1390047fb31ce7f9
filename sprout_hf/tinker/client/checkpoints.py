"""Save and load a training client's adapter and optimizer."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import lasting_name
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.adapters import record_adapter_base
from sprout_hf.loading.configs import adapter_config, base_of
from sprout_hf.storage import FORMAT_VERSION, write_json

Metadata = Mapping[str, object] | None

METADATA_FILE = "user_metadata.json"
_OPTIMIZER_FILE = "optimizer.safetensors"


def require_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.=+ -]{0,199}", name):
        raise SproutError(f"{name!r} cannot name a checkpoint: use letters, digits and ._-, with no folder")
    return name


def save_adapter(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, folder: Path, run_metadata: Metadata, metadata: Metadata
) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)
    tokenizer.save_pretrained(folder)
    record_adapter_base(model, folder)
    if run_metadata or metadata:
        write_json(folder / METADATA_FILE, {"run": run_metadata, "checkpoint": metadata})


def load_adapter(model: PeftModel, folder: Path) -> None:
    """Load the adapter in `folder` into `model`. If its base, shapes or scale differ, raise and change nothing."""
    config = adapter_config(folder)
    if config is None:
        raise SproutError(f"{folder} is not a saved adapter")
    with as_sprout_error(f"cannot load {folder}"):
        saved = load_file(folder / "adapter_model.safetensors")
        current = get_peft_model_state_dict(model, save_embedding_layers=False)
    base = base_of(folder, config)
    if base != model.get_base_model().name_or_path:
        raise SproutError(
            f"{folder.name} has another base than this client, {lasting_name(base)}; "
            "open it with create_training_client_from_state"
        )
    if {name: value.shape for name, value in saved.items()} != {name: value.shape for name, value in current.items()}:
        raise SproutError(f"{folder.name} has another rank or other targets than this client")
    if any(getattr(config, name) != getattr(model.active_peft_config, name) for name in ("lora_alpha", "use_rslora")):
        raise SproutError(
            f"{folder.name} has another lora_alpha or use_rslora than this client; "
            "open it with create_training_client_from_state"
        )
    set_peft_model_state_dict(model, saved)


def save_optimizer(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], folder: Path) -> None:
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in parameters.items()}
    tensors = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
    save_file(tensors, folder / _OPTIMIZER_FILE, {"format_version": str(FORMAT_VERSION)})


def read_optimizer(folder: Path, parameters: Mapping[str, Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    path = folder / _OPTIMIZER_FILE
    if not path.is_file():
        raise SproutError(f"{folder} holds no optimizer: it was not written by save_state")
    state: dict[Tensor, dict[str, Tensor]] = {}
    with as_sprout_error(f"cannot load {path}"):
        for label, value in load_file(path).items():
            name, _, key = label.rpartition("/")
            device = "cpu" if key == "step" else parameters[name].device
            state.setdefault(parameters[name], {})[key] = value.to(device, copy=True)
    return state
