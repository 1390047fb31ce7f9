"""What the server may open: the models named at its start, and the `tinker://` paths in its own folder."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sprout_hf.client import ServiceClient
from sprout_hf.client.states import METADATA_FILE, require_name
from sprout_hf.errors import SproutError
from sprout_hf.interop.export import stock_tokenizer
from sprout_hf.loading.adapters import adapter_config
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import context_of, load_config, load_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.outputs import replaceable_folder
from sprout_hf.server.limits import Refusal
from sprout_hf.storage import Json, is_staging, read_json, staging_path

_KINDS = {"weights": "training", "sampler_weights": "sampler"}
_RUN_ID = re.compile(r"[0-9a-f]{32}:train:\d{1,9}")


@dataclass(frozen=True)
class ServedModel:
    name: str
    location: str
    tokenizer_id: str  # what the SDK's `AutoTokenizer` opens, with no code of ours
    arch: str
    context: int


class _InFolder(ServiceClient):
    def _new_folder(self) -> Path:
        return self._root


class Store:
    def __init__(self, root: Path, names: Sequence[str], placement: Placement) -> None:
        self.root, self._placement = root.resolve(), placement
        self.models = [self._serve(name) for name in dict.fromkeys(names)]

    def _serve(self, name: str) -> ServedModel:
        if adapter_config(name):
            raise SproutError(f"{name} is an adapter; serve its base, or merge it with `sprout export`")
        config, tokenizer, location = load_config(name), load_tokenizer(name), locate(name)
        tokenizer_id = location
        if config.model_type == "sprout":
            folder = self.root / "tokenizers" / f"{Path(name).name}-{hashlib.sha256(location.encode()).hexdigest()[:8]}"
            with replaceable_folder(folder, overwrite=True, inputs=[location]) as staging:
                stock_tokenizer(tokenizer).save_pretrained(staging)
            tokenizer_id = str(folder)
        return ServedModel(name, location, tokenizer_id, config.model_type, context_of(config))

    def model(self, name: object) -> ServedModel:
        for model in self.models:
            if name in (model.name, model.location, model.tokenizer_id):
                return model
        raise Refusal(f"this server does not serve {name!r}, only: {', '.join(own.name for own in self.models)}")

    def service(self, run_id: str | None = None) -> ServiceClient:
        """One whose training client saves under `run_id`."""
        return _InFolder(root=self._run_folder(run_id) if run_id else self.root, **vars(self._placement))

    def path_of(self, run_id: str, saved: str | Path) -> str:
        return f"tinker://{run_id}/{'/'.join(Path(saved).parts[-2:])}"

    def folder_of(self, path: str) -> Path:
        run_id, _, rest = path.removeprefix("tinker://").partition("/")
        kind, _, name = rest.partition("/")
        if not path.startswith("tinker://") or kind not in _KINDS:
            raise Refusal(f"{path!r} is not a path that a save of this server gave")
        folder = self._run_folder(run_id) / kind / require_name(name)
        if not folder.is_dir() or not folder.resolve().is_relative_to(self.root):
            raise Refusal(f"nothing is saved at {path}", 404)
        return folder

    def base_of(self, path: str) -> ServedModel:
        return self.model(locate(self._config(path)["base_model_name_or_path"]))

    def weights_info(self, path: str) -> Json:
        config = self._config(path)
        targets = set(config["target_modules"])
        parts = {"train_mlp": "down_proj", "train_attn": "o_proj", "train_unembed": "lm_head"}
        trained = {part: module in targets for part, module in parts.items()}
        return {"base_model": self.base_of(path).name, "is_lora": True, "lora_rank": config["r"], **trained}

    def checkpoints(self, run_id: str) -> list[Json]:
        """Oldest first."""
        folders = (own for kind in _KINDS for own in (self._run_folder(run_id) / kind).glob("*") if not is_staging(own))
        return [
            {
                "checkpoint_id": f"{folder.parent.name}/{folder.name}",
                "checkpoint_type": _KINDS[folder.parent.name],
                "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(),
                "tinker_path": self.path_of(run_id, folder),
                "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
                "user_metadata": _metadata(folder).get("checkpoint"),
            }
            for folder in sorted(folders, key=lambda own: own.stat().st_mtime)
        ]

    def training_run(self, run_id: str) -> Json:
        if not (saved := self.checkpoints(run_id)):
            raise Refusal(f"{run_id} has saved nothing", 404)
        last, path = {own["checkpoint_type"]: own for own in saved}, saved[-1]["tinker_path"]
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
        shutil.rmtree(folder.rename(staging_path(folder)))  # renamed first, so that half of it is never seen

    def _config(self, path: str) -> Json:
        return read_json(self.folder_of(path) / "adapter_config.json")

    def _run_folder(self, run_id: str) -> Path:
        if not _RUN_ID.fullmatch(run_id):
            raise Refusal(f"{run_id!r} is no training run of this server", 404)
        return self.root / run_id.replace(":", "-")  # Windows allows no colon


def _metadata(folder: Path) -> Json:
    return read_json(path) if (path := folder / METADATA_FILE).is_file() else {}
