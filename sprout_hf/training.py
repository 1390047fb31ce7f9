"""Training from Python: the parts that a recipe is made of, and `finetune`, which drives them as an iterator."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.data.records import Row
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.isolation import PROCESS_LOCK
from sprout_hf.loading.models import CausalLM
from sprout_hf.runs.callbacks import summarise_epoch
from sprout_hf.runs.checkpoints import list_checkpoints
from sprout_hf.runs.data import ArchitectureArguments, DataArguments, ModelArguments, load_examples
from sprout_hf.runs.models import load_policy, new_policy
from sprout_hf.runs.run import RECIPES, Run, build_trainer
from sprout_hf.storage import Json
from sprout_hf.trainers.base import SproutTrainer, speed_up
from sprout_hf.trainers.configs import ends_epoch
from sprout_hf.trainers.dpo import DPOArguments, SproutDPOTrainer
from sprout_hf.trainers.grpo import GRPOArguments, SproutGRPOTrainer
from sprout_hf.trainers.kto import KTOArguments, SproutKTOTrainer
from sprout_hf.trainers.orpo import ORPOArguments, SproutORPOTrainer
from sprout_hf.trainers.sft import PretrainArguments, SFTArguments, SproutSFTTrainer

__all__ = [
    "ArchitectureArguments",
    "DPOArguments",
    "DataArguments",
    "GRPOArguments",
    "KTOArguments",
    "ModelArguments",
    "ORPOArguments",
    "PretrainArguments",
    "Run",
    "SFTArguments",
    "SproutDPOTrainer",
    "SproutGRPOTrainer",
    "SproutKTOTrainer",
    "SproutORPOTrainer",
    "SproutSFTTrainer",
    "load_examples",
    "load_policy",
    "new_policy",
    "speed_up",
]

_SHARED = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]

Cancel = threading.Event | asyncio.Event | None

_METHODS = ("sft", "dpo", "orpo", "kto", "grpo")


# Training in a thread of an application, which may have other trainers and uses for chance.
#
# `Trainer` keeps its random stream and accelerate's state in the process. So a run puts its own there only while it has
# the turn, and hands the turn back after each step.


class SharedProcessState:
    def __init__(self) -> None:
        self._states: list[dict] = [{} for _ in _SHARED]
        self._stream, self._gpu_streams = torch.Generator().get_state(), _gpu_streams()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def handed_back(self) -> Iterator[None]:
        self._give()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        PROCESS_LOCK.acquire()
        self._swap()

    def _give(self) -> None:
        self._swap()
        PROCESS_LOCK.release()

    def _swap(self) -> None:
        for index, shared in enumerate(_SHARED):
            self._states[index], mine = dict(shared), self._states[index]
            shared.clear()
            shared.update(mine)
        self._stream, stream = torch.get_rng_state(), self._stream
        torch.set_rng_state(stream)
        self._gpu_streams, streams = _gpu_streams(), self._gpu_streams
        torch.cuda.set_rng_state_all(streams)


def _gpu_streams() -> list[torch.Tensor]:
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


@dataclass(frozen=True)
class Progress:
    epoch: int  # from 1
    step: int
    total: int
    loss: float
    validation_loss: float | None  # the latest
    learning_rate: float
    tokens_per_second: float
    elapsed: float  # seconds
    reward: float | None = None  # GRPO's


@dataclass(frozen=True)
class Epoch:
    """`model` is the model in training, in evaluation mode. Training waits until the next epoch is asked for."""

    epoch: int
    step: int
    loss: float
    validation_loss: float | None
    tokens_per_second: float
    model: CausalLM
    tokenizer: PreTrainedTokenizerBase
    validation_reward: float | None = None  # GRPO's


@dataclass(frozen=True)
class Result:
    """`path` is the final model, or after an early stop the newest checkpoint, or None if no step was taken."""

    path: Path | None
    finished: bool
    steps: int
    loss: float | None
    validation_loss: float | None
    validation_reward: float | None = None


def finetune(
    model: str | Path,
    data: str | Path | Collection[Row],
    *,
    method: str = "sft",
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    device: str | None = None,
    lora: bool = False,
    cancel: Cancel = None,
    on_progress: Callable[[Progress], object] | None = None,
    **settings: object,
) -> "FineTuning":
    """Train by iterating over the result, with `for` or `async for`.

    `data` is what `--dataset_name` takes, or rows in memory. `settings` are the recipe's other flags, such as
    `output_dir`, `resume` or `reward`. `on_progress` is called after each step, from the training thread.
    """
    if method not in _METHODS:
        raise SproutError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if not isinstance(data, str | Path | Collection) or isinstance(data, dict):
        raise SproutError(f"data must be a file, a folder, a Hub id or rows, not {type(data).__name__}")
    if not isinstance(model, str | Path):
        raise SproutError("model must be a folder, a Hub id or 'sprout-nano'; save a model in memory first")
    rows = None if isinstance(data, str | Path) else data
    given = {
        "model_name_or_path": model,
        "dataset_name": data if rows is None else None,
        "num_train_epochs": epochs,
        "per_device_train_batch_size": batch_size,
        "learning_rate": learning_rate,
        "device_name": device,
        "use_peft": lora,
    }
    values = {key: str(v) if isinstance(v, Path) else v for key, v in (given | settings).items() if v is not None}
    classes = RECIPES[method]
    names = [{field.name for field in fields(cls) if field.init} for cls in classes]
    if unknown := sorted(values.keys() - set().union(*names)):
        raise SproutError(f"{method} has no setting {', '.join(map(repr, unknown))}")
    turns = SharedProcessState()
    with turns.taken(), as_sprout_error("bad settings"):
        arguments = [
            cls(**{key: values[key] for key in own & values.keys()}) for cls, own in zip(classes, names, strict=True)
        ]
    return FineTuning(arguments, rows, cancel, on_progress, turns)


class FineTuning:
    """Yields an `Epoch` after each epoch, once. When the loop is left, in any way, `result` is set."""

    def __init__(
        self,
        arguments: list,
        rows: Collection[Row] | None,
        cancel: Cancel,
        on_progress: Callable[[Progress], object] | None,
        turns: SharedProcessState | None = None,
    ) -> None:
        self.result: Result | None = None
        self._arguments, self._rows = arguments, rows
        self._relay = _Relay(cancel, on_progress, turns or SharedProcessState())
        self._started = False

    def __iter__(self) -> Generator[Epoch, None, None]:
        if self._started:
            raise SproutError("a fine-tuning runs once; call finetune again, with resume=True to continue it")
        self._started, relay = True, self._relay
        thread = threading.Thread(target=self._train, name="sprout-training", daemon=True)
        thread.start()
        try:
            while isinstance(item := relay.outbox.get(), Epoch):
                yield item
                relay.proceed.release()
        finally:
            relay.left.set()
            relay.proceed.release()
            thread.join()
        if item is not None:
            raise item

    def __aiter__(self) -> "_AsyncEpochs":
        return _AsyncEpochs(iter(self), self._relay.left)

    def _train(self) -> None:
        model_args, data_args, args = self._arguments
        try:
            with self._relay.turns.taken(), Run(args, model_args) as run:
                trainer, examples = build_trainer(model_args, data_args, args, rows=self._rows)
                self._relay.trainer, final = trainer, None
                trainer.add_callback(self._relay)
                try:
                    final = run.train(trainer, examples, self._relay.should_stop)
                finally:
                    self.result = _result(run, final)
            self._relay.outbox.put(self._relay.failure)
        except BaseException as error:
            self._relay.outbox.put(error)


def _result(run: Run, final: Json | None) -> Result:
    if final:
        last = final.get("last_validation", {})
        return Result(run.folder, True, final["steps"], final["loss"], last.get("eval_loss"), last.get("eval_reward"))
    state, path = run.trainer.state, next(reversed(list_checkpoints(run.folder)), None)
    return Result(
        path, False, state.global_step, *(_latest(state, name) for name in ("loss", "eval_loss", "eval_reward"))
    )


def _latest(state: TrainerState, name: str) -> float | None:
    return next((line[name] for line in reversed(state.log_history) if name in line), None)


class _Relay(TrainerCallback):
    """Passes progress and epochs from the training thread to the caller."""

    trainer: SproutTrainer

    def __init__(
        self, cancel: Cancel, on_progress: Callable[[Progress], object] | None, turns: SharedProcessState
    ) -> None:
        self.cancel, self.on_progress, self.turns = cancel, on_progress, turns
        self.failure: Exception | None = None  # of `on_progress`; the run saves and stops before it is raised
        self.outbox: queue.SimpleQueue[Epoch | BaseException | None] = queue.SimpleQueue()
        self.proceed, self.left = threading.Semaphore(0), threading.Event()

    def should_stop(self) -> bool:
        return self.left.is_set() or bool(self.failure or (self.cancel and self.cancel.is_set()))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._began = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        logs = state.log_history[-1]
        if self.on_progress and "loss" in logs and not self.failure:
            position = (math.ceil(state.epoch), state.global_step, state.max_steps)
            losses = (logs["loss"], _latest(state, "eval_loss"))
            speed = (logs["learning_rate"], logs["tokens_per_second"], time.monotonic() - self._began)
            with self.turns.handed_back():
                try:
                    self.on_progress(Progress(*position, *losses, *speed, logs.get("reward")))
                except Exception as error:
                    self.failure = error

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with self.turns.handed_back():
            time.sleep(0)  # so that a thread which waits for the turn gets it

    def on_epoch_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **_: object,
    ) -> None:
        if ends_epoch(state) and not self.left.is_set() and not self.failure:
            metrics = {"loss": math.nan, "tokens_per_second": math.nan} | summarise_epoch(state)  # with logging off
            numbers = (metrics["loss"], _latest(state, "eval_loss"), metrics["tokens_per_second"])
            parts = (self.trainer.model.eval(), self.trainer.processing_class, _latest(state, "eval_reward"))
            with self.turns.handed_back():
                self.outbox.put(Epoch(math.ceil(state.epoch), state.global_step, *numbers, *parts))
                self.proceed.acquire()


class _AsyncEpochs:
    """Not an async generator: that would be closed only later, where dropping this closes the loop at once."""

    def __init__(self, epochs: Generator[Epoch, None, None], left: threading.Event) -> None:
        self._epochs, self._left = epochs, left

    def __aiter__(self) -> "_AsyncEpochs":
        return self

    async def __anext__(self) -> Epoch:
        with ThreadPoolExecutor(1) as waiter:
            pending = asyncio.wrap_future(waiter.submit(next, self._epochs, None))
            try:
                epoch = await asyncio.shield(pending)
            except asyncio.CancelledError:
                self._left.set()
                await pending
                self._epochs.close()
                raise
        if epoch is None:
            raise StopAsyncIteration
        return epoch
