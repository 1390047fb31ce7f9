"""`sprout_hf.predict`, which runs a prediction job and returns its rows as a DataFrame."""

import json
import re
import tempfile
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
from sprout_hf.tasks.inference.jobs import SETTINGS, PredictionJob
from sprout_hf.tasks.inference.journal import Journal
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.inference.predict import Predictor, added_rows, survey
from sprout_hf.tasks.inference.served import ServedModel
from sprout_hf.tasks.inference.tables import TableWriter, plain
from sprout_hf.utils.sampling import text_hash

prediction_job = partial(PredictionJob, data_options=DataOptions, asks_for_a_story=asks_for_a_story)


def predict(
    model: str | Path | CausalLM,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: bool = True,
    **settings: object,
) -> pd.DataFrame:
    """Answer each row, and return the rows with their `prediction` and `probability`. A DataFrame keeps its index.

    Args:
        model: A folder, a Hub id, a name on the server at `base_url`, or a model that is already loaded.
        data: A path, a list of rows or of strings, a DataFrame, a Series or a `Dataset`, or a single message.
        tokenizer: That of a loaded model. The task is read from the folder that it came from.
        progress: Show a progress bar, and the messages of `sprout predict`.
        **settings: The flags of `sprout predict`, such as `columns`, `system` or `choices`.

    Example:
        >>> predict("runs/mine", ["The bath will not drain"]).prediction[0]
    """
    with python_call(progress):
        given = {key for key, value in settings.items() if value is not None}
        if isinstance(model, str | Path):
            if tokenizer is not None:
                raise SproutError("tokenizer is only for a model that is already loaded")
            name = str(model)
        else:
            unused = given & {"device", "dtype", "base_url"}
            if unused:
                raise SproutError(f"{min(unused)} has no use, since the model is already loaded")
            tokenizer = _tokenizer_of(model, tokenizer)
            name = tokenizer.name_or_path

        is_message = isinstance(data, str) and not _is_like_a_path(data)
        rows = as_data([data] if is_message else data)
        file_options, options, sampling, device_options = build_settings("predict", SETTINGS, settings)
        job = prediction_job(name, rows, file_options, options, sampling, device_options, given)
        total = survey(job, TableWriter(".jsonl"))
        if tokenizer is None or isinstance(model, str | Path):
            cells = _answer(Predictor(job.load(), job), total)
        else:
            was_training = model.training
            try:
                local = LocalModel(model.eval(), tokenizer, job.task, options.constrain)
                cells = _answer(Predictor(local, job), total)
            finally:
                model.train(was_training)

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


def _answer(predictor: Predictor, total: int) -> pd.DataFrame:
    """Return the added columns. A server's answers cost money, so until all have come they are kept under runs/."""
    with tempfile.TemporaryDirectory(prefix="sprout-") as folder:
        journal = Journal(Path(folder, "predictions"), {})
        if isinstance(predictor.model, ServedModel):
            settings = predictor.settings()
            Path("runs").mkdir(exist_ok=True)
            journal = Journal(Path("runs", f"predictions-{text_hash(json.dumps(settings)):x}.partial"), settings)
        predictor.complete(journal, total)
        cells = pd.DataFrame(plain(list(added_rows(predictor.job, journal))))
        if not journal.refused:  # or else the same call asks for those rows again
            journal.path.unlink()
    return cells
