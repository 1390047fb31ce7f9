"""The service client, which loads models and creates training and sampling clients."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Self, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import NANO, nano_version
from sprout_hf.errors import SproutError
from sprout_hf.loading.adapters import adding_layers, untie_head
from sprout_hf.loading.configs import adapter_config, base_of
from sprout_hf.loading.inspection import without_peft
from sprout_hf.loading.models import DeviceOptions, load_on_device
from sprout_hf.loading.names import locate
from sprout_hf.storage import new_folder_name
from sprout_hf.tinker.client.checkpoints import Metadata
from sprout_hf.tinker.client.futures import APIFuture, finished, in_thread
from sprout_hf.tinker.client.sampling import SamplingClient
from sprout_hf.tinker.client.training import TrainingClient
from sprout_hf.tinker.client.types import require_adam

_LORA_ALPHA = 32  # Tinker has no such field, and its cookbook assumes this value


class ServiceClient:
    """Creates training and sampling clients that run in this process.

    Args:
        user_metadata: Metadata that is saved with every checkpoint of its training clients.
        project_id: Added to that metadata.
        display_name: Added to that metadata.
        base_url: Must be None. To talk to a server, use the `tinker` package.
        api_key: Ignored.
        default_headers_overrides: Ignored.
        root: The folder for checkpoints. Each training client saves in its own subfolder.
        device: "cpu", "cuda", "cuda:N" or "mps". By default the best for the machine and the model.
        dtype: "auto", "float32", "bfloat16" or "float16". By default bfloat16 where that is faster.

    Example:
        >>> service = ServiceClient(root="runs/client")
        >>> trainer = service.create_lora_training_client("sprout-nano", rank=8)
        >>> sampler = service.create_sampling_client(base_model="sprout-nano")
    """

    def __init__(
        self,
        user_metadata: Metadata = None,
        project_id: str | None = None,
        *,
        display_name: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        default_headers_overrides: Mapping[str, str] | None = None,
        root: str | Path = "runs/client",
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        if base_url is not None:
            raise SproutError(
                "this client runs in your process and takes no base_url; for a server, use the tinker package"
            )
        self._root = Path(root).expanduser().resolve()
        self._device_options = DeviceOptions(device, dtype)  # type: ignore[arg-type]
        labels = {"project_id": project_id, "display_name": display_name}
        self._metadata = {name: value for name, value in labels.items() if value} | dict(user_metadata or {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def close(self, status: str, detail: str | None = None) -> APIFuture[None]:
        """Do nothing. There is no session to end, and a client's memory is freed with its last reference."""
        return finished(None)

    def create_lora_training_client(
        self,
        base_model: str,
        rank: int = 32,
        seed: int | None = None,
        train_mlp: bool = True,
        train_attn: bool = True,
        train_unembed: bool = True,
        user_metadata: Metadata = None,
        optimizer: object = None,
    ) -> TrainingClient:
        """Start a new LoRA adapter on `base_model`. `train_unembed` puts LoRA on the output head."""
        require_adam(optimizer)
        if rank < 1 or not (train_mlp or train_attn or train_unembed):
            raise SproutError("LoRA needs a rank of at least 1, and one of train_mlp, train_attn and train_unembed")
        if adapter_config(base_model):
            raise SproutError(f"{base_model} is an adapter; continue it with create_training_client_from_state")
        model, tokenizer = load_on_device(base_model, self._device_options)
        if train_unembed:
            untie_head(without_peft(model))
        trained = {"mlp": train_mlp, "self_attn": train_attn, "lm_head": train_unembed}
        targets = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and any(trained.get(component) for component in name.split("."))
        }
        if not targets - {"lm_head"} and (train_mlp or train_attn):
            raise SproutError(f"{base_model} has no Llama-style `mlp` or `self_attn` layers to put LoRA on")
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=_LORA_ALPHA, target_modules=sorted(targets))
        with adding_layers(model, secrets.randbits(63) if seed is None else seed):
            return self._client(cast(PeftModel, get_peft_model(model, config).eval()), tokenizer, user_metadata)

    def create_training_client_from_state(
        self, path: str, base_model: str | None = None, user_metadata: Metadata = None, optimizer: object = None
    ) -> TrainingClient:
        """Continue training a saved adapter, with a new optimizer."""
        require_adam(optimizer)
        config = adapter_config(path)
        if not config:
            raise SproutError(f"{path} is not a saved adapter")
        base = base_of(path, config)
        if base_model and locate(base_model) != base and not (base_model == NANO and nano_version(base)):
            raise SproutError(f"{path} was trained on {config.base_model_name_or_path}, not on {base_model}")
        model, tokenizer = load_on_device(path, self._device_options, keep_adapter=True)
        return self._client(cast(PeftModel, model), tokenizer, user_metadata)

    def create_training_client_from_state_with_optimizer(
        self, path: str, base_model: str | None = None, user_metadata: Metadata = None
    ) -> TrainingClient:
        """Continue training from a checkpoint of `save_state`, with its optimizer state."""
        client = self.create_training_client_from_state(path, base_model, user_metadata)
        client.load_state_with_optimizer(path).result()
        return client

    def create_sampling_client(
        self,
        model_path: str | None = None,
        base_model: str | None = None,
        retry_config: object = None,
        record_stability_info: bool = False,
    ) -> SamplingClient:
        """Sample from the weights saved at `model_path`, or, without that, from `base_model`."""
        name = model_path or base_model
        if not name:
            raise SproutError("give model_path or base_model")
        config = adapter_config(name)
        model, tokenizer = load_on_device(name, self._device_options)
        return SamplingClient(model, tokenizer, str(config.base_model_name_or_path if config else name))

    create_lora_training_client_async = in_thread(create_lora_training_client)
    create_training_client_from_state_async = in_thread(create_training_client_from_state)
    create_training_client_from_state_with_optimizer_async = in_thread(create_training_client_from_state_with_optimizer)
    create_sampling_client_async = in_thread(create_sampling_client)

    def _client(self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, metadata: Metadata) -> TrainingClient:
        labels = self._metadata | dict(metadata or {})
        return TrainingClient(model, tokenizer, self._new_folder(), self.create_sampling_client, labels)

    def _new_folder(self) -> Path:
        """Return the folder in which a new training client saves. The server overrides this."""
        return self._root / new_folder_name("lora")
