"""The object that `sprout_hf.load` returns, which answers rows inside an application."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import cast, overload

import numpy as np
import pandas as pd
import torch
from datasets import Dataset

from sprout_hf.api.frames import as_data
from sprout_hf.api.messages import in_keywords, python_call
from sprout_hf.data.columns import parse_columns
from sprout_hf.data.formats import REQUEST_KEYS
from sprout_hf.data.records import normalise_key
from sprout_hf.errors import SproutError
from sprout_hf.loading.configs import model_folder, weight_files_hash
from sprout_hf.tasks.definition.tags import as_trained
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.predictor import Predictor
from sprout_hf.tasks.inference.prompts import Answer
from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.in_memory import InMemory

_CHUNK_ROWS = 512
_IMPORTING_PROCESS = os.getpid()
# Spark and Ray unpickle a function's objects again for each of its tasks, so a worker keeps what it has loaded.
_restored: dict[tuple[str, str], "LoadedModel"] = {}


@dataclass(frozen=True)
class Prediction:
    """A model's answer to one row.

    Attributes:
        value: A label, a list of tags, parsed JSON, a list of calls with their `name` and `arguments`, or text.
            It is None if the row has a `problem`.
        probability: What the model gave the whole answer.
        text: The answer as the model wrote it.
        input_cut: Whether the input was shortened to the task's `max_prompt_tokens`.
        problem: Why there is no value, if there is none.
    """

    value: object = None
    probability: float | None = None
    text: str = ""
    input_cut: bool = False
    problem: str | None = None


class LoadedModel:
    """Answers a row, or a list of rows. Calls from several threads take turns, since each one uses all cores.

    Args:
        load_again: Loads the same model with the same settings. It is pickled in place of the weights.
    """

    def __init__(self, predictor: Predictor, load_again: partial["LoadedModel"]) -> None:
        self._predictor, self._load_again = predictor, load_again
        self._answered = 0  # a row's seed comes from its number, so that each call gets new samples
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held
        with self.in_use():
            predictor.load()
        # The files are hashed, and not the loaded weights, whose type depends on the machine.
        weights = weight_files_hash(str(model_folder(predictor.name)))
        self._sha256 = sha256(json.dumps([weights, predictor.task.identity(), predictor.examples]).encode()).hexdigest()

    @property
    def task(self) -> Task:
        return self._predictor.task

    def __repr__(self) -> str:
        return f"LoadedModel({self._predictor.name!r})"

    @overload
    def __call__(self, rows: str | Mapping) -> Prediction: ...
    @overload
    def __call__(self, rows: list | tuple | pd.DataFrame | pd.Series | Dataset) -> list[Prediction]: ...
    def __call__(self, rows: object) -> Prediction | list[Prediction]:
        """Answer a message or a dict of columns. For several rows, return a list in their order.

        A single row that cannot be answered raises `SproutError`. Among several, it gets a `problem`.
        """
        with python_call():
            if isinstance(rows, pd.Series) and self._names_an_input(rows.index):  # as from `DataFrame.apply`
                (rows,) = cast(InMemory, as_data(rows.to_frame().T)).value
            if isinstance(rows, Mapping) and _is_batch(rows):
                rows = pd.DataFrame({name: list(cells) for name, cells in rows.items()})
            if not isinstance(rows, str | Mapping):
                return [_prediction(outcome, self.task) for outcome in self._answer(rows)]
            (outcome,) = self._answer([rows if isinstance(rows, str) else dict(rows)])
            if isinstance(outcome, UnusableRecord):
                raise SproutError(f"cannot answer this row: {outcome.cause}")
            return _prediction(outcome, self.task)

    def _names_an_input(self, names: Iterable[object]) -> bool:
        columns = [*self.task.columns.values(), *parse_columns(self._predictor.options.columns).values()]
        known = {*REQUEST_KEYS, *(normalise_key(name) for column in columns for name in (column, *column.split("+")))}
        return any(isinstance(name, str) and normalise_key(name) in known for name in names)

    def _answer(self, rows: object) -> Iterator[Answer | UnusableRecord]:
        data = as_data(rows)
        if isinstance(data, str):
            raise SproutError("to answer a file, pass the loaded model and its path to sprout_hf.predict")
        if not len(data.value):
            return
        requests = self._predictor.requests(data)
        for chunk in in_chunks((record for _, record in requests), _CHUNK_ROWS):
            with self.in_use() as predictor:
                outcomes = predictor.answer(requests, dict(enumerate(chunk, self._answered)))
                self._answered += len(chunk)
            yield from outcomes.values()

    @contextmanager
    def in_use(self) -> Iterator[Predictor]:
        """Wait until no other thread uses the model."""
        if os.getpid() != _IMPORTING_PROCESS:
            torch.set_num_threads(1)  # after a fork, OpenMP would wait forever for the threads of the parent
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            yield self._predictor

    def __reduce__(self) -> tuple[Callable, tuple]:
        return _restore, (self._load_again, self._sha256)


def _restore(load_again: partial[LoadedModel], expected_sha256: str) -> LoadedModel:
    key = (repr(load_again), expected_sha256)
    if key not in _restored:
        loaded = load_again()
        if loaded._sha256 != expected_sha256:
            raise SproutError(f"{loaded._predictor.name} has changed since this object loaded it; load it again")
        for outdated in [other for other in _restored if other[0] == key[0]]:
            del _restored[outdated]
        _restored[key] = loaded
    return _restored[key]


def _is_batch(row: Mapping) -> bool:
    """Return whether this holds a list of cells for each column, as `Dataset.map` and Ray pass a batch."""
    are_lists = bool(row) and all(isinstance(cells, list | tuple | np.ndarray | pd.Series) for cells in row.values())
    is_conversation = are_lists and any(
        isinstance(cell, dict) and "role" in cell for own in row.values() for cell in own
    )
    return are_lists and not is_conversation and len({len(cells) for cells in row.values()}) == 1


def _prediction(answer: Answer | UnusableRecord, task: Task) -> Prediction:
    if isinstance(answer, UnusableRecord):
        return Prediction(problem=in_keywords(answer.cause))
    if not answer.ended:
        problem = "the answer did not end; raise max_new_tokens"
        return Prediction(None, answer.probability, answer.prediction, answer.input_cut, problem)
    return Prediction(_value(answer, task), answer.probability, answer.prediction, answer.input_cut)


def _value(answer: Answer, task: Task) -> object:
    if answer.calls:
        return json.loads(answer.prediction)
    if task.kind in ("json", "tags") and answer.prediction not in task.labels:
        with suppress(ValueError):  # without its grammar, a model may write anything
            return json.loads(as_trained(answer.prediction, task.tags, as_lists=True))
    return answer.prediction
