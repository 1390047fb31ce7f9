"""`sprout_hf.load`, which keeps a model ready to answer, and `sprout_hf.predict`, which returns a DataFrame."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from pathlib import Path

import pandas as pd
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sprout_hf.api.frames import Data, as_data
from sprout_hf.api.keywords import build_settings
from sprout_hf.api.messages import python_call
from sprout_hf.data.readers.text_files import suffix_of
from sprout_hf.data.sources import SUFFIXES
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.stories.instructions import asks_for_a_story
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.inference.jobs import PredictionJob
from sprout_hf.tasks.inference.journal import Journal
from sprout_hf.tasks.inference.loaded import LoadedModel
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.predict import added_rows, survey
from sprout_hf.tasks.inference.predictor import SETTINGS, Predictor
from sprout_hf.tasks.inference.served import ServedModel
from sprout_hf.tasks.inference.tables import TableWriter, plain
from sprout_hf.utils.sampling import text_hash

new_predictor = partial(Predictor, data_options=DataOptions, asks_for_a_story=asks_for_a_story)


def load(model: str | Path, **settings: object) -> LoadedModel:
    """Load a model once, for an application that then calls it with each row.

    Args:
        model: A folder, a Hub id or an adapter.
        **settings: The flags of `sprout predict` for a local model, such as `columns`, `choices` or `device`.

    Example:
        >>> router = load("runs/tickets")
        >>> router({"subject": "Help", "body": "I cannot sign in."}).value
    """
    with python_call(progress=False):
        if not isinstance(model, str | Path):
            raise SproutError(f"model must be a folder or a Hub id, not {type(model).__name__}")
        unused = _given(settings) & {"base_url", "prediction_column"}
        if unused:
            raise SproutError(f"load has no setting {min(unused)!r}; use sprout_hf.predict")
        name = str(_absolute(model))
        settings |= {key: _absolute(settings[key]) for key in settings.keys() & {"examples", "schema", "tools"}}
        return LoadedModel(_predictor("load", name, settings), partial(load, name, **settings))


def predict(
    model: str | Path | LoadedModel | CausalLM,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: bool = True,
    **settings: object,
) -> pd.DataFrame:
    """Answer each row, and return the rows with their `prediction` and `probability`. A DataFrame keeps its index.

    Args:
        model: A folder, a Hub id, a name on the server at `base_url`, the result of `load`, or a Transformers model.
        data: A path, a list of rows or of strings, a DataFrame, a Series or a `Dataset`, or a single message.
        tokenizer: That of a Transformers model. The task is read from the folder that it came from.
        progress: Show a progress bar, and the messages of `sprout predict`.
        **settings: The flags of `sprout predict`, such as `columns`, `system` or `choices`.

    Example:
        >>> predict("runs/mine", ["The bath will not drain"]).prediction[0]
    """
    with python_call(progress):
        if tokenizer is not None and isinstance(model, str | Path | LoadedModel):
            raise SproutError("tokenizer is only for a Transformers model that is already loaded")
        is_message = isinstance(data, str) and not _is_like_a_path(data)
        rows = as_data([data] if is_message else data)
        if isinstance(model, LoadedModel):
            if _given(settings):
                raise SproutError(f"give {min(_given(settings))} to sprout_hf.load, since the model is already loaded")
            with model.in_use() as predictor:
                return _with_predictions(data, PredictionJob(predictor, rows), load=lambda: None)
        if isinstance(model, str | Path):
            predictor = _predictor("predict", str(model), settings)
            return _with_predictions(data, PredictionJob(predictor, rows), predictor.load)

        unused = _given(settings) & {"device", "dtype", "base_url"}
        if unused:
            raise SproutError(f"{min(unused)} has no use, since the model is already loaded")
        tokenizer = _tokenizer_of(model, tokenizer)
        predictor, was_training = _predictor("predict", tokenizer.name_or_path, settings), model.training
        try:
            local = LocalModel(model.eval(), tokenizer, predictor.task, predictor.options.constrain)
            return _with_predictions(data, PredictionJob(predictor, rows), partial(predictor.use, local))
        finally:
            model.train(was_training)


def _absolute(value: object) -> object:
    """Return a path in full, since a worker that unpickles the model may have another working folder."""
    return str(Path(value).resolve()) if isinstance(value, str | Path) and Path(value).exists() else value


def _given(settings: Mapping[str, object]) -> set[str]:
    return {key for key, value in settings.items() if value is not None}


def _predictor(call: str, name: str, settings: Mapping[str, object]) -> Predictor:
    file_options, options, sampling, device_options = build_settings(call, SETTINGS, settings)
    return new_predictor(name, file_options, options, sampling, device_options, _given(settings))


def _with_predictions(data: Data, job: PredictionJob, load: Callable[[], None]) -> pd.DataFrame:
    """Return the rows with their added columns. The model is loaded only once all rows have been checked."""
    total = survey(job, TableWriter(".jsonl"))
    load()
    cells = _answer(job, total)
    frame = data if isinstance(data, pd.DataFrame) else pd.DataFrame(plain(list(job.requests.written())))
    if isinstance(data, pd.Series):
        frame = frame.set_axis(data.index)
    return frame.assign(**{name: column.array for name, column in cells.items()})


def _is_like_a_path(text: str) -> bool:
    """A mistyped path must be refused, and not answered."""
    return bool(re.fullmatch(r"\S*([/\\]\S*|\.\w+)", text)) or ("\n" not in text and suffix_of(Path(text)) in SUFFIXES)


def _tokenizer_of(model: object, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise SproutError(f"model must be a folder, a Hub id or a loaded causal model, not {type(model).__name__}")
    if tokenizer is None and (hasattr(model, "peft_config") or not model.name_or_path):
        # An adapter goes by its base's name, where neither its chat template nor its task is.
        raise SproutError(
            "this model does not say where its tokenizer is; pass tokenizer=AutoTokenizer.from_pretrained(its folder)"
        )
    return copy(tokenizer) if tokenizer else load_tokenizer(str(model.name_or_path))  # its template may be given tools


def _answer(job: PredictionJob, total: int) -> pd.DataFrame:
    """Return the added columns. A server's answers cost money, so until all have come they are kept under runs/."""
    with tempfile.TemporaryDirectory(prefix="sprout-") as folder:
        journal = Journal(Path(folder, "predictions"), {})
        if isinstance(job.model, ServedModel):
            settings = job.settings()
            Path("runs").mkdir(exist_ok=True)
            journal = Journal(Path("runs", f"predictions-{text_hash(json.dumps(settings)):x}.partial"), settings)
        job.complete(journal, total)
        cells = pd.DataFrame(plain(list(added_rows(job, journal))))
        if not journal.refused:  # or else the same call asks for those rows again
            journal.path.unlink()
    return cells
