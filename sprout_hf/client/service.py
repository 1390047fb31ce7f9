"""Where clients come from."""

import secrets
from pathlib import Path
from typing import cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from sprout_hf.client.futures import in_thread
from sprout_hf.client.sampling import SamplingClient
from sprout_hf.client.training import TrainingClient
from sprout_hf.errors import SproutError
from sprout_hf.loading.adapters import adapter_config, adding_layers, untie_head
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import load_placed, without_peft

_LORA_ALPHA = 32  # Tinker has no such field, and its cookbook assumes this value


class ServiceClient:
    """`root` is the folder under which clients save, each in a subfolder of its own."""

    def __init__(
        self, *, root: str | Path = "runs/client", device: str | None = None, dtype: str | None = None
    ) -> None:
        self._root, self._placement = Path(root).expanduser().resolve(), Placement(device, dtype)  # type: ignore[arg-type]

    def create_lora_training_client(
        self,
        base_model: str,
        rank: int = 32,
        seed: int | None = None,
        train_mlp: bool = True,
        train_attn: bool = True,
        train_unembed: bool = True,
    ) -> TrainingClient:
        if rank < 1 or not (train_mlp or train_attn or train_unembed):
            raise SproutError("LoRA needs a rank of at least 1, and one of train_mlp, train_attn and train_unembed")
        if adapter_config(base_model):
            raise SproutError(f"{base_model} is an adapter; continue it with create_training_client_from_state")
        model, tokenizer = load_placed(base_model, self._placement)
        if train_unembed:
            untie_head(without_peft(model))
        parts = {"mlp": train_mlp, "self_attn": train_attn, "lm_head": train_unembed}
        targets = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and any(parts.get(part) for part in name.split("."))
        }
        if not targets - {"lm_head"} and (train_mlp or train_attn):
            raise SproutError(f"{base_model} has no Llama-style `mlp` or `self_attn` layers to put LoRA on")
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=_LORA_ALPHA, target_modules=sorted(targets))
        with adding_layers(model, secrets.randbits(63) if seed is None else seed):
            return TrainingClient(get_peft_model(model, config).eval(), tokenizer, self._root)

    def create_training_client_from_state(self, path: str) -> TrainingClient:
        """Continue any saved adapter, with a new optimizer."""
        return self._restore(path, None)

    def create_training_client_from_state_with_optimizer(self, path: str) -> TrainingClient:
        return self._restore(path, Path(path))

    def create_sampling_client(self, model_path: str | None = None, base_model: str | None = None) -> SamplingClient:
        """From saved weights, which name their own base, or else from `base_model` as it is."""
        if not (name := model_path or base_model):
            raise SproutError("give model_path or base_model")
        return SamplingClient(*load_placed(name, self._placement))

    create_lora_training_client_async = in_thread(create_lora_training_client)
    create_training_client_from_state_async = in_thread(create_training_client_from_state)
    create_training_client_from_state_with_optimizer_async = in_thread(create_training_client_from_state_with_optimizer)
    create_sampling_client_async = in_thread(create_sampling_client)

    def _restore(self, path: str, optimizer_from: Path | None) -> TrainingClient:
        if not adapter_config(path):
            raise SproutError(f"{path} is not a saved adapter")
        model, tokenizer = load_placed(path, self._placement, keep_adapter=True)
        return TrainingClient(cast(PeftModel, model), tokenizer, self._root, optimizer_from)
