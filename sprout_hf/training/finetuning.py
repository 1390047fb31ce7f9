"""`finetune`, which runs a recipe as an iterator over its epochs, and `fit`, which runs one to its end."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.api.frames import Data, as_several
from sprout_hf.api.keywords import build_settings
from sprout_hf.api.messages import in_keywords, python_call
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.runs.checkpoints import list_checkpoints
from sprout_hf.runs.metrics import summarise_epoch
from sprout_hf.storage import Json
from sprout_hf.tokenization.rows import Row
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.configs import ends_epoch
from sprout_hf.training.assembly import Run, build_trainer
from sprout_hf.training.methods import FINE_TUNING_METHODS, recipe_settings
from sprout_hf.utils.in_memory import InMemory
from sprout_hf.utils.isolation import PROCESS_LOCK

Cancel = threading.Event | asyncio.Event | None

_ACCELERATE_STATES = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]


class _ProcessState:
    """One run's private copy of the process-wide state that `Trainer` uses: PyTorch's RNG and Accelerate's singletons.

    The application that `finetune` runs in may have other trainers and other uses for the RNG. So a run swaps its state
    in only while it holds `PROCESS_LOCK`, and releases the lock after each step.
    """

    def __init__(self) -> None:
        self._states: list[dict] = [{} for _ in _ACCELERATE_STATES]
        self._rng_state, self._gpu_rng_states = torch.Generator().get_state(), _gpu_rng_states()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self._release()

    @contextmanager
    def released(self) -> Iterator[None]:
        self._release()
        try:
            yield
        finally:
            self._acquire()

    def _acquire(self) -> None:
        PROCESS_LOCK.acquire()
        self._swap()

    def _release(self) -> None:
        self._swap()
        PROCESS_LOCK.release()

    def _swap(self) -> None:
        for index, shared in enumerate(_ACCELERATE_STATES):
            self._states[index], incoming = dict(shared), self._states[index]
            shared.clear()
            shared.update(incoming)
        self._rng_state, rng_state = torch.get_rng_state(), self._rng_state
        torch.set_rng_state(rng_state)
        self._gpu_rng_states, gpu_rng_states = _gpu_rng_states(), self._gpu_rng_states
        torch.cuda.set_rng_state_all(gpu_rng_states)


def _gpu_rng_states() -> list[torch.Tensor]:
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


@dataclass(frozen=True)
class Progress:
    """The state of training after a logged step, as passed to `on_progress`."""

    epoch: int  # from 1
    step: int
    total: int
    loss: float
    validation_loss: float | None  # the latest
    learning_rate: float
    tokens_per_second: float
    elapsed: float  # seconds
    reward: float | None = None  # GRPO only


@dataclass(frozen=True)
class Epoch:
    """The metrics of a finished epoch, and the model that is being trained, in evaluation mode.

    Training waits until the caller asks for the next epoch.
    """

    epoch: int
    step: int
    loss: float
    validation_loss: float | None
    tokens_per_second: float
    model: CausalLM
    tokenizer: PreTrainedTokenizerBase
    validation_reward: float | None = None  # GRPO only


@dataclass(frozen=True)
class Result:
    """The outcome of a fine-tuning.

    `path` is the final model, or after an early stop the newest checkpoint, or None if no step was taken.
    """

    path: Path | None
    finished: bool
    steps: int
    loss: float | None
    validation_loss: float | None
    validation_reward: float | None = None
    score: float | None = None  # SFT's main score on the held-out rows


def finetune(
    model: str | Path,
    data: Data,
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
    """Set up a fine-tuning, which trains as you iterate over it with `for` or `async for`.

    Args:
        model: A folder, a Hub id or "sprout-nano".
        data: A path, a Hub id, a list of rows, a DataFrame or a `Dataset`. A list may hold several of those.
        method: The name of a recipe, such as "sft", "dpo" or "grpo".
        epochs, batch_size, learning_rate, device: By default the recipe's.
        lora: Train a LoRA adapter instead of every weight.
        cancel: An event. Once it is set, training saves and stops.
        on_progress: Called with a `Progress` after each logged step, from the training thread.
        **settings: The recipe's other flags, such as `output_dir`, `resume` or `reward`.

    Example:
        >>> for epoch in finetune("sprout-nano", "tickets.csv", epochs=2, lora=True):
        ...     print(epoch.epoch, epoch.loss)
    """
    if method not in FINE_TUNING_METHODS:
        raise SproutError(f"method must be one of {', '.join(FINE_TUNING_METHODS)}, not {method!r}")
    if on_progress is not None and not callable(on_progress):
        raise SproutError("on_progress must be a function, which is called with a Progress")
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise SproutError("cancel must be an event, such as threading.Event(), which you set to stop training")
    if not isinstance(model, str | Path):
        raise SproutError("model must be a folder, a Hub id or 'sprout-nano'; save a model in memory first")
    data = as_several(data)
    rows = data.value if isinstance(data, InMemory) else None
    given = {
        "model_name_or_path": model,
        "dataset_name": data if rows is None else None,
        "num_train_epochs": epochs,
        "per_device_train_batch_size": batch_size,
        "learning_rate": learning_rate,
        "device_name": device,
        "use_peft": lora,
    }
    process_state = _ProcessState()
    with process_state.held(), python_call():
        arguments = build_settings(method, recipe_settings(method), given | settings)
    return FineTuning(arguments, rows, cancel, on_progress, process_state)


def fit(model: str | Path, data: Data, *, progress: bool = True, **settings: Any) -> Result:
    """Run `finetune` to its end, and return its `Result`. An interrupt saves the run, and says how to resume it.

    Args:
        model, data, **settings: As for `finetune`.
        progress: Show a progress bar, and the messages of `sprout sft`.

    Example:
        >>> run = fit("sprout-nano", frame, columns={"prompt": "Message", "completion": "Team"}, lora=True)
    """
    with python_call(progress):
        tuning = finetune(model, data, **settings)
        with closing(iter(tuning)) as epochs:
            for _ in epochs:
                pass
    return cast(Result, tuning.result)


class FineTuning:
    """The iterator that `finetune` returns. It trains in a thread, and yields an `Epoch` after each epoch.

    It can be iterated only once. However the loop is left, the thread ends and `result` is set.
    """

    def __init__(
        self,
        arguments: list,
        rows: Collection[Row] | None,
        cancel: Cancel,
        on_progress: Callable[[Progress], object] | None,
        process_state: _ProcessState,
    ) -> None:
        self.result: Result | None = None
        self._arguments, self._rows = arguments, rows
        self._relay = _Relay(cancel, on_progress, process_state)
        self._started = False

    def __iter__(self) -> Generator[Epoch, None, None]:
        if self._started:
            raise SproutError("a fine-tuning runs once; call finetune again, with resume=True to continue it")
        self._started, relay = True, self._relay
        thread = threading.Thread(target=copy_context().run, args=[self._train], name="sprout-training", daemon=True)
        thread.start()
        try:
            while isinstance(item := relay.outbox.get(), Epoch):
                yield item
                relay.proceed.release()
        finally:
            relay.loop_exited.set()
            relay.proceed.release()
            thread.join()
        if item is not None:
            raise SproutError(in_keywords(str(item))) if isinstance(item, SproutError) else item

    def __aiter__(self) -> "_AsyncEpochs":
        return _AsyncEpochs(iter(self), self._relay.loop_exited)

    def _train(self) -> None:
        model_args, data_args, args = self._arguments
        try:
            with self._relay.process_state.held(), Run(args, model_args) as run:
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
        return Result(
            path=run.folder,
            finished=True,
            steps=final["steps"],
            loss=final["loss"],
            validation_loss=last.get("eval_loss"),
            validation_reward=last.get("eval_reward"),
            score=final.get("held_out", {}).get("score", {}).get("value"),
        )
    state, checkpoints = run.trainer.state, list_checkpoints(run.folder)
    return Result(
        path=checkpoints[-1] if checkpoints else None,
        finished=False,
        steps=state.global_step,
        loss=_latest(state, "loss"),
        validation_loss=_latest(state, "eval_loss"),
        validation_reward=_latest(state, "eval_reward"),
    )


def _latest(state: TrainerState, name: str) -> float | None:
    return next((line[name] for line in reversed(state.log_history) if name in line), None)


class _Relay(TrainerCallback):
    """Passes progress and epochs from the training thread to the caller."""

    trainer: SproutTrainer

    def __init__(
        self, cancel: Cancel, on_progress: Callable[[Progress], object] | None, process_state: _ProcessState
    ) -> None:
        self.cancel, self.on_progress, self.process_state = cancel, on_progress, process_state
        self.failure: Exception | None = None  # from `on_progress`; raised after the run has saved and stopped
        self.outbox: queue.SimpleQueue[Epoch | BaseException | None] = queue.SimpleQueue()
        self.proceed, self.loop_exited = threading.Semaphore(0), threading.Event()

    def should_stop(self) -> bool:
        return self.loop_exited.is_set() or bool(self.failure or (self.cancel and self.cancel.is_set()))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._began = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        logs = state.log_history[-1]
        if self.on_progress and "loss" in logs and not self.failure:
            progress = Progress(
                epoch=math.ceil(state.epoch),
                step=state.global_step,
                total=state.max_steps,
                loss=logs["loss"],
                validation_loss=_latest(state, "eval_loss"),
                learning_rate=logs["learning_rate"],
                tokens_per_second=logs["tokens_per_second"],
                elapsed=time.monotonic() - self._began,
                reward=logs.get("reward"),
            )
            with self.process_state.released():
                try:
                    self.on_progress(progress)
                except Exception as error:
                    self.failure = error

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with self.process_state.released():
            time.sleep(0)  # so that a thread which waits for the lock gets it

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if ends_epoch(state) and not self.loop_exited.is_set() and not self.failure:
            metrics = summarise_epoch(state)  # empty if logging is off
            epoch = Epoch(
                epoch=math.ceil(state.epoch),
                step=state.global_step,
                loss=metrics.get("loss", math.nan),
                validation_loss=_latest(state, "eval_loss"),
                tokens_per_second=metrics.get("tokens_per_second", math.nan),
                model=self.trainer.model.eval(),
                tokenizer=self.trainer.processing_class,
                validation_reward=_latest(state, "eval_reward"),
            )
            with self.process_state.released():
                self.outbox.put(epoch)
                self.proceed.acquire()


class _AsyncEpochs:
    """Iterates over the epochs for `async for`. Dropping it stops training at once, unlike an async generator."""

    def __init__(self, epochs: Generator[Epoch, None, None], loop_exited: threading.Event) -> None:
        self._epochs, self._loop_exited = epochs, loop_exited

    def __aiter__(self) -> "_AsyncEpochs":
        return self

    async def __anext__(self) -> Epoch:
        with ThreadPoolExecutor(1) as waiter:
            pending = asyncio.wrap_future(waiter.submit(next, self._epochs, None))
            try:
                epoch = await asyncio.shield(pending)
            except asyncio.CancelledError:
                self._loop_exited.set()
                await pending
                self._epochs.close()
                raise
        if epoch is None:
            raise StopAsyncIteration
        return epoch
