"""The models that the server offers, and the checkpoints that it has saved."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sprout_hf.errors import SproutError
from sprout_hf.hub.llama import stock_tokenizer
from sprout_hf.loading.configs import adapter_config, load_config
from sprout_hf.loading.inspection import context_length
from sprout_hf.loading.models import DeviceOptions, load_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.storage import Json, is_staging, read_json, staging_path
from sprout_hf.tinker.client.checkpoints import METADATA_FILE, require_name
from sprout_hf.tinker.client.service import ServiceClient
from sprout_hf.tinker.server.limits import RequestError
from sprout_hf.utils.outputs import replaceable_folder

_KINDS = {"weights": "training", "sampler_weights": "sampler"}  # a checkpoint's folder, and its type in Tinker's API
_RUN_ID = re.compile(r"[0-9a-f]{32}:train:\d{1,9}")


@dataclass(frozen=True)
class HostedModel:
    name: str
    location: str
    tokenizer_id: str  # a tokenizer that the SDK's `AutoTokenizer` can open without this package
    arch: str
    context: int


class _FixedFolderClient(ServiceClient):
    """A service client whose training client saves directly in `root`, not in a new subfolder."""

    def _new_folder(self) -> Path:
        return self._root


class Store:
    """The served models, and the checkpoints under `root`, which are addressed as `tinker://RUN_ID/KIND/NAME`."""

    def __init__(self, root: Path, names: Sequence[str], device_options: DeviceOptions) -> None:
        self.root, self._device_options = root.resolve(), device_options
        self.models = [self._serve(name) for name in dict.fromkeys(names)]

    def _serve(self, name: str) -> HostedModel:
        if adapter_config(name):
            raise SproutError(f"{name} is an adapter; serve its base, or merge it with `sprout export`")
        config, tokenizer, location = load_config(name), load_tokenizer(name), locate(name)
        tokenizer_id = location
        if config.model_type == "sprout":
            folder = self.root / "tokenizers" / f"{Path(name).name}-{hashlib.sha256(location.encode()).hexdigest()[:8]}"
            with replaceable_folder(folder, overwrite=True, inputs=[location]) as staging:
                stock_tokenizer(tokenizer).save_pretrained(staging)
            tokenizer_id = str(folder)
        return HostedModel(name, location, tokenizer_id, config.model_type, context_length(config))

    def model(self, name: object) -> HostedModel:
        for model in self.models:
            if name in (model.name, model.location, model.tokenizer_id):
                return model
        served = ", ".join(model.name for model in self.models)
        raise RequestError(f"this server does not serve {name!r}, only: {served}")

    def service(self, run_id: str | None = None) -> ServiceClient:
        """Return a service client whose training client saves in the folder of `run_id`."""
        return _FixedFolderClient(root=self._run_folder(run_id) if run_id else self.root, **vars(self._device_options))

    def path_of(self, run_id: str, saved: str | Path) -> str:
        return f"tinker://{run_id}/{'/'.join(Path(saved).parts[-2:])}"

    def folder_of(self, path: str) -> Path:
        """Return the folder of a `tinker://` path, which must exist and lie under `root`."""
        run_id, _, rest = path.removeprefix("tinker://").partition("/")
        kind, _, name = rest.partition("/")
        if not path.startswith("tinker://") or kind not in _KINDS:
            raise RequestError(f"{path!r} is not a path that a save of this server gave")
        folder = self._run_folder(run_id) / kind / require_name(name)
        if not folder.is_dir() or not folder.resolve().is_relative_to(self.root):
            raise RequestError(f"nothing is saved at {path}", 404)
        return folder

    def base_of(self, path: str) -> HostedModel:
        return self.model(locate(self._config(path)["base_model_name_or_path"]))

    def weights_info(self, path: str) -> Json:
        config = self._config(path)
        targets = set(config["target_modules"])
        modules = {"train_mlp": "down_proj", "train_attn": "o_proj", "train_unembed": "lm_head"}
        trained = {flag: module in targets for flag, module in modules.items()}
        return {"base_model": self.base_of(path).name, "is_lora": True, "lora_rank": config["r"], **trained}

    def checkpoints(self, run_id: str) -> list[Json]:
        """List a run's checkpoints, oldest first."""
        run_folder = self._run_folder(run_id)
        folders = (path for kind in _KINDS for path in (run_folder / kind).glob("*") if not is_staging(path))
        return [
            {
                "checkpoint_id": f"{folder.parent.name}/{folder.name}",
                "checkpoint_type": _KINDS[folder.parent.name],
                "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(),
                "tinker_path": self.path_of(run_id, folder),
                "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
                "user_metadata": _metadata(folder).get("checkpoint"),
            }
            for folder in sorted(folders, key=lambda path: path.stat().st_mtime)
        ]

    def training_run(self, run_id: str) -> Json:
        saved = self.checkpoints(run_id)
        if not saved:
            raise RequestError(f"{run_id} has saved nothing", 404)
        last = {checkpoint["checkpoint_type"]: checkpoint for checkpoint in saved}
        path = saved[-1]["tinker_path"]
        return self.weights_info(path) | {
            "training_run_id": run_id,
            "model_owner": "local",
            "last_request_time": saved[-1]["time"],
            "last_checkpoint": last.get("training"),
            "last_sampler_checkpoint": last.get("sampler"),
            "user_metadata": _metadata(self.folder_of(path)).get("run"),
        }

    def delete(self, path: str) -> None:
        folder = self.folder_of(path)
        shutil.rmtree(folder.rename(staging_path(folder)))  # the rename hides it while it is half deleted

    def _config(self, path: str) -> Json:
        return read_json(self.folder_of(path) / "adapter_config.json")

    def _run_folder(self, run_id: str) -> Path:
        if not _RUN_ID.fullmatch(run_id):
            raise RequestError(f"{run_id!r} is no training run of this server", 404)
        return self.root / run_id.replace(":", "-")  # Windows allows no colon


def _metadata(folder: Path) -> Json:
    path = folder / METADATA_FILE
    return read_json(path) if path.is_file() else {}
