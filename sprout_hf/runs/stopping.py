"""Pause a run at the end of a step, with a checkpoint, on a signal or a request."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sprout_hf.runs.saving import Saver
from sprout_hf.utils.isolation import accelerate_launcher

# `accelerate launch` kills its child 5 s after a signal. Waiting longer than this would leave no time to save.
_LAUNCHER_GRACE_SECONDS = 1.5


class StepAbandoned(Exception):
    """Raised between micro-batches, while the weights are still those of the last whole step."""


class Stopper(TrainerCallback):
    """Pauses the run at the end of a step, after a signal, a cancellation or `--stop_after` steps."""

    def __init__(self, saver: Saver, cancelled: Callable[[], bool] | None) -> None:
        self.trainer, self._saver, self._cancelled = saver.trainer, saver, cancelled
        self.signal: int | None = None
        self.paused = False
        self._deadline = float("inf")
        self._steps = 0

    def _stop_requested(self) -> bool:
        return self.signal is not None or bool(self._cancelled and self._cancelled())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._steps += 1
        self._decide_stop(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Ask for a checkpoint if the run is pausing. `Trainer` also calls this after a stop inside an epoch."""
        self._decide_stop(control)
        if self.paused and state.global_step > self._saver.saved_step:
            control.should_save = True

    def _decide_stop(self, control: TrainerControl) -> None:
        args = self.trainer.args
        if control.should_training_stop:  # the run is over, by its schedule or a callback of the user's
            return
        stop = self._stop_requested() or self._steps == args.stop_after
        if args.world_size > 1:  # a signal may have reached only some ranks so far
            stop = bool(self.trainer.accelerator.reduce(torch.tensor(float(stop), device=args.device), "sum"))
        self.paused = control.should_training_stop = stop

    def check(self) -> None:
        """Abandon the step if a stop came before training began, or if there is no time left to finish it.

        A validation is not abandoned for lack of time, because its step's log needs it.
        """
        before_first_step = self._stop_requested() and not self.trainer.is_in_train
        overdue = time.monotonic() > self._deadline and self.trainer.model.training
        if self.trainer.args.world_size == 1 and (before_first_step or overdue):
            self.paused = True
            raise StepAbandoned

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        launched = accelerate_launcher() is not None
        if self.signal is None:
            self.signal = number
            if launched:
                self._deadline = time.monotonic() + _LAUNCHER_GRACE_SECONDS
            os.write(2, b"\nStopping: finishing the step, then saving.\n")  # logging is not safe in a handler
        elif not launched:  # the launcher repeats a Ctrl-C by itself; from the user, a second one means now
            self._deadline = 0
