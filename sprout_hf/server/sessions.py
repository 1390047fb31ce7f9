"""What the server holds for a session: its clients, samplers, checkpoints and results, each within limits."""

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
from sprout_hf.loading.models import DeviceOptions, context_of, load_config, load_tokenizer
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

_KINDS = {"weights": "training", "sampler_weights": "sampler"}
_RUN_ID = re.compile(r"[0-9a-f]{32}:train:\d{1,9}")

Call = Callable[[TrainingClient], Awaitable[object]]

PATIENCE = 30.0  # seconds that later calls wait for one that is missing

_KEPT_RESULTS = 256  # after they were fetched, for a retry whose answer was lost


class RequestError(SproutError):
    """The SDK sends a request again after 408, 409, 429 and any 5xx, and raises at once after the others."""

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
    tokenizer_id: str  # what the SDK's `AutoTokenizer` opens, with no code of ours
    arch: str
    context: int


class _InFolder(ServiceClient):
    def _new_folder(self) -> Path:
        return self._root


class Store:
    def __init__(self, root: Path, names: Sequence[str], device_options: DeviceOptions) -> None:
        self.root, self._placement = root.resolve(), device_options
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
        raise RequestError(f"this server does not serve {name!r}, only: {', '.join(own.name for own in self.models)}")

    def service(self, run_id: str | None = None) -> ServiceClient:
        """One whose training client saves under `run_id`."""
        return _InFolder(root=self._run_folder(run_id) if run_id else self.root, **vars(self._placement))

    def path_of(self, run_id: str, saved: str | Path) -> str:
        return f"tinker://{run_id}/{'/'.join(Path(saved).parts[-2:])}"

    def folder_of(self, path: str) -> Path:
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
            raise RequestError(f"{run_id} has saved nothing", 404)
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
            raise RequestError(f"{run_id!r} is no training run of this server", 404)
        return self.root / run_id.replace(":", "-")  # Windows allows no colon


def _metadata(folder: Path) -> Json:
    return read_json(path) if (path := folder / METADATA_FILE).is_file() else {}


class OrderedCalls:
    def __init__(self, client: Awaitable[TrainingClient]) -> None:
        self._next, self._waiting = 1, dict[int, tuple[Call, asyncio.Future]]()
        self._arrived, self._closing = asyncio.Event(), False
        self.worker = asyncio.create_task(self._work(client))

    def add(self, seq_id: int | None, call: Call) -> asyncio.Future:
        """Without a `seq_id`, a call comes after all that have arrived."""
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
        """Calls that can run still do, since one of them may be a last save."""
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

    async def _wait(self) -> None:
        self._arrived.clear()
        try:
            await asyncio.wait_for(self._arrived.wait(), PATIENCE if self._waiting else None)
        except TimeoutError:  # running them could take a step without its gradient
            for _, outcome in self._waiting.values():
                outcome.set_exception(SproutError(f"request {self._next} never arrived, so this later one was not run"))
            self._next = max(self._waiting) + 1
            self._waiting.clear()


@dataclass
class Training:
    model: ServedModel
    client: asyncio.Future[TrainingClient]
    calls: OrderedCalls
    failure: str | None = None  # of a backward pass since the last step

    @property
    def failed(self) -> bool:
        return self.client.done() and self.client.exception() is not None


@dataclass
class Sampler:
    model: ServedModel
    path: str | None = None
    load: Callable[[], SamplingClient] | None = None  # a snapshot that was never saved has none
    client: SamplingClient | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Session:
    def __init__(self) -> None:
        self.id, self.last_heard = uuid.uuid4().hex, time.monotonic()
        self.trainings: dict[str, Training] = {}
        self.samplers: OrderedDict[str, Sampler] = OrderedDict()  # the least recently used first
        self._pending: dict[str, asyncio.Future] = {}
        self._fetched: OrderedDict[str, asyncio.Future] = OrderedDict()

    def promise(self, request_id: str, start: Callable[[], Awaitable[object]]) -> str:
        """A request that comes again gets the first one's result."""
        if self.outcome(request_id) is None:
            if len(self._pending) >= MAX_PENDING:
                raise RequestError(f"{MAX_PENDING:,} results of this session have not been fetched", 429)
            self._pending[request_id] = outcome = asyncio.ensure_future(start())
            outcome.add_done_callback(partial(_report, request_id))
        return request_id

    def outcome(self, request_id: str) -> asyncio.Future | None:
        return self._pending.get(request_id) or self._fetched.get(request_id)

    def mark_fetched(self, request_id: str) -> None:
        if outcome := self._pending.pop(request_id, None):
            self._fetched[request_id] = outcome
        if len(self._fetched) > _KEPT_RESULTS:
            self._fetched.popitem(last=False)

    def hold(self, sampler_id: str, sampler: Sampler) -> None:
        """No SDK says when it is done with a sampler, and a loop makes one at each step."""
        self.samplers[sampler_id] = sampler
        self.samplers.move_to_end(sampler_id)
        loaded = [own for own in self.samplers.values() if own.client]
        for own in loaded[:-MAX_SAMPLERS]:
            own.client = own.client if own.lock.locked() else None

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
    def __init__(self, timeout: float, give_memory_back: Callable[[], None]) -> None:
        self._timeout, self._give_memory_back = timeout, give_memory_back
        self._open: dict[str, Session] = {}

    def create(self) -> Session:
        require_within(len(self._open) + 1, MAX_SESSIONS, "sessions")
        session = Session()
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """The name of a training client, a sampler or a request starts with its session's."""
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
        return sum(not own.failed for session in self._open.values() for own in session.trainings.values())

    async def unload(self, model_id: str) -> None:
        (calls := self.training(model_id).calls).close()
        del self.of(model_id).trainings[model_id]
        await calls.worker
        self._give_memory_back()

    async def end(self, session_id: str, why: str) -> None:
        if session := self._open.pop(session_id, None):
            await session.close()
            await asyncio.sleep(0)  # for the tasks that were cancelled to let go
            self._give_memory_back()
            logger.info("Session %s %s.", session_id[:8], why)

    async def end_the_silent(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 2, 10))
            for own in list(self._open):
                if own in self._open and time.monotonic() - self._open[own].last_heard > self._timeout:
                    await self.end(own, "fell silent, and was ended")


def _report(request_id: str, outcome: asyncio.Future) -> None:
    """A loop seldom looks at every result."""
    if not outcome.cancelled() and (error := outcome.exception()):
        logger.warning("Session %s: %s", request_id[:8], first_line(error))
