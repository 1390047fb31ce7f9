"""The server's state and its limits: models and checkpoints, and each session's clients, samplers and results."""

import asyncio
import hashlib
import logging
import re
import shutil
import time
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from sprout_hf.client import SamplingClient, ServiceClient, TrainingClient
from sprout_hf.client.training import METADATA_FILE, require_name
from sprout_hf.errors import SproutError, first_line
from sprout_hf.interop.export import stock_tokenizer
from sprout_hf.loading.adapters import adapter_config
from sprout_hf.loading.models import DeviceOptions, context_length, load_config, load_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.storage import Json, is_staging, read_json, replaceable_folder, staging_path

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20
MAX_DATUMS = 4096  # in a request; the SDK splits a batch at 1,024
MAX_SAMPLES = 1024
MAX_STOPS = 256
MAX_RANK = 512
MAX_SESSIONS = 256
MAX_TRAINING_CLIENTS = 16  # at once, over all sessions
MAX_SAMPLERS = 8  # in memory, for each session
MAX_PENDING = 4096  # results of a session that have not been fetched
MISSING_CALL_TIMEOUT = 30.0  # seconds that later calls wait for a missing one
_KEPT_RESULTS = 256  # fetched results that are kept, in case the response was lost and the SDK retries

_KINDS = {"weights": "training", "sampler_weights": "sampler"}  # a checkpoint's folder, and its type in Tinker's API
_RUN_ID = re.compile(r"[0-9a-f]{32}:train:\d{1,9}")

Call = Callable[[TrainingClient], Awaitable[object]]


class RequestError(SproutError):
    """An error with an HTTP status. The SDK retries after 408, 409, 429 and any 5xx, and raises after the others."""

    def __init__(self, cause: str, status: int = 400) -> None:
        super().__init__(cause)
        self.status = status


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"{count:,} {what} are over this server's limit of {limit:,}")


@dataclass(frozen=True)
class ServedModel:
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
        return ServedModel(name, location, tokenizer_id, config.model_type, context_length(config))

    def model(self, name: object) -> ServedModel:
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

    def base_of(self, path: str) -> ServedModel:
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
        if not (saved := self.checkpoints(run_id)):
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
    return read_json(path) if (path := folder / METADATA_FILE).is_file() else {}


class OrderedCalls:
    """Runs a training client's calls in `seq_id` order, whatever the order in which they arrive."""

    def __init__(self, client: Awaitable[TrainingClient]) -> None:
        self._next, self._waiting = 1, dict[int, tuple[Call, asyncio.Future]]()
        self._arrived, self._closing = asyncio.Event(), False
        self.worker = asyncio.create_task(self._work(client))

    def add(self, seq_id: int | None, call: Call) -> asyncio.Future:
        """Queue `call` and return its future. Without a `seq_id`, it runs after all calls that have arrived."""
        if seq_id == 0 and self._next == 1:  # an SDK that counts from 0
            self._next = 0
        seq_id = max([self._next - 1, *self._waiting]) + 1 if seq_id is None else seq_id
        outcome = asyncio.get_running_loop().create_future()
        if seq_id < self._next or seq_id in self._waiting:
            outcome.set_exception(SproutError(f"the turn of request {seq_id} has passed, so it is not run again"))
        else:
            self._waiting[seq_id] = call, outcome
            self._arrived.set()
        return outcome

    def close(self) -> None:
        """End the worker once it has run the calls that are ready, since one of them may be a final save."""
        self._closing = True
        self._arrived.set()

    async def _work(self, client: Awaitable[TrainingClient]) -> None:
        while self._next in self._waiting or not self._closing:
            if self._next not in self._waiting:
                await self._wait()
                continue
            call, outcome = self._waiting.pop(self._next)
            self._next += 1
            try:
                outcome.set_result(await call(await client))
            except Exception as error:
                outcome.set_exception(error)
        self._fail_waiting()

    async def _wait(self) -> None:
        self._arrived.clear()
        try:
            await asyncio.wait_for(self._arrived.wait(), MISSING_CALL_TIMEOUT if self._waiting else None)
        except TimeoutError:
            self._fail_waiting()

    def _fail_waiting(self) -> None:
        """Give up the calls behind a missing one, since running them could take a step without its gradient."""
        for _, outcome in self._waiting.values():
            outcome.set_exception(SproutError(f"request {self._next} never arrived, so this later one was not run"))
        self._next = max(self._waiting, default=self._next - 1) + 1
        self._waiting.clear()


@dataclass
class Training:
    """A session's training client, which may still be loading, and its queue of calls."""

    model: ServedModel
    client: asyncio.Future[TrainingClient]
    calls: OrderedCalls
    failure: str | None = None  # the error of a backward pass that failed since the last step

    @property
    def failed(self) -> bool:
        return self.client.done() and self.client.exception() is not None


@dataclass
class Sampler:
    """A session's sampling client, which `load` opens on first use and again after an eviction."""

    model: ServedModel
    path: str | None = None
    load: Callable[[], SamplingClient] | None = None  # None for a snapshot that exists only in memory
    client: SamplingClient | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Session:
    """The training clients, samplers and results of one SDK session."""

    def __init__(self) -> None:
        self.id, self.last_heard = uuid.uuid4().hex, time.monotonic()
        self.trainings: dict[str, Training] = {}
        self.samplers: OrderedDict[str, Sampler] = OrderedDict()  # the least recently used first
        self._pending: dict[str, asyncio.Future] = {}
        self._fetched: OrderedDict[str, asyncio.Future] = OrderedDict()

    def submit(self, request_id: str, start: Callable[[], Awaitable[object]]) -> str:
        """Start a request and keep its future under `request_id`. A retry gets the first attempt's result."""
        if self.outcome(request_id) is None:
            if len(self._pending) >= MAX_PENDING:
                raise RequestError(f"{MAX_PENDING:,} results of this session have not been fetched", 429)
            self._pending[request_id] = outcome = asyncio.ensure_future(start())
            outcome.add_done_callback(partial(_log_failure, request_id))
        return request_id

    def outcome(self, request_id: str) -> asyncio.Future | None:
        return self._pending.get(request_id) or self._fetched.get(request_id)

    def mark_fetched(self, request_id: str) -> None:
        if outcome := self._pending.pop(request_id, None):
            self._fetched[request_id] = outcome
        if len(self._fetched) > _KEPT_RESULTS:
            self._fetched.popitem(last=False)

    def use_sampler(self, sampler_id: str, sampler: Sampler) -> None:
        """Mark a sampler as just used, and evict the idle ones that exceed `MAX_SAMPLERS`, least recently used first.

        No SDK says when it is done with a sampler, and a training loop makes a new one at each step.
        """
        self.samplers[sampler_id] = sampler
        self.samplers.move_to_end(sampler_id)
        loaded = [other for other in self.samplers.values() if other.client]
        for stale in loaded[:-MAX_SAMPLERS]:
            if not stale.lock.locked():
                stale.client = None

    async def close(self) -> None:
        for training in self.trainings.values():
            training.calls.close()
        for request_id, outcome in self._pending.items():
            if ":sample:" in request_id:
                outcome.cancel()
        await asyncio.gather(*(training.calls.worker for training in self.trainings.values()))
        for held in (self.trainings, self.samplers, self._pending, self._fetched):
            held.clear()


class Sessions:
    """The open sessions. One that sends nothing for `timeout` seconds is ended."""

    def __init__(self, timeout: float, release_memory: Callable[[], None]) -> None:
        self._timeout, self._give_memory_back = timeout, release_memory
        self._open: dict[str, Session] = {}

    def create(self) -> Session:
        require_within(len(self._open) + 1, MAX_SESSIONS, "sessions")
        session = Session()
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """Return the session whose id starts `name`, as in a client's or a request's id, and mark it as active."""
        if (session := self._open.get(name.partition(":")[0])) is None:
            raise RequestError(
                "the session has ended, fell silent, or began before a restart; saved states remain", status
            )
        session.last_heard = time.monotonic()
        return session

    def training(self, model_id: str) -> Training:
        if (training := self.of(model_id).trainings.get(model_id)) is None:
            raise RequestError(f"there is no training client {model_id}", 404)
        return training

    def sampler(self, sampler_id: str) -> Sampler:
        if (sampler := self.of(sampler_id).samplers.get(sampler_id)) is None:
            raise RequestError(f"there is no sampler {sampler_id}", 404)
        return sampler

    def count_trainings(self) -> int:
        return sum(not training.failed for session in self._open.values() for training in session.trainings.values())

    async def unload(self, model_id: str) -> None:
        calls = self.training(model_id).calls
        calls.close()
        del self.of(model_id).trainings[model_id]
        await calls.worker
        self._give_memory_back()

    async def end(self, session_id: str, why: str) -> None:
        if session := self._open.pop(session_id, None):
            await session.close()
            await asyncio.sleep(0)  # lets the cancelled tasks release what they hold
            self._give_memory_back()
            logger.info("Session %s %s.", session_id[:8], why)

    async def end_idle_sessions(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 2, 10))
            for session_id in list(self._open):
                session = self._open.get(session_id)  # it may have ended during an earlier await
                if session and time.monotonic() - session.last_heard > self._timeout:
                    await self.end(session_id, "fell silent, and was ended")


def _log_failure(request_id: str, outcome: asyncio.Future) -> None:
    """Log a failed request, since a training loop seldom reads every result."""
    if not outcome.cancelled() and (error := outcome.exception()):
        logger.warning("Session %s: %s", request_id[:8], first_line(error))
