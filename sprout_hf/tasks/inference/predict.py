"""Write the rows of a file out again, with the columns that their predictions add."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sprout_hf.data.readers.text_files import suffix_of
from sprout_hf.data.records import normalise_key, parse_json
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json, sha256_of, staged_file
from sprout_hf.tasks.definition.schemas import keys_of
from sprout_hf.tasks.definition.tags import as_in_file
from sprout_hf.tasks.inference.jobs import CUT, INVALID, REFUSED, PredictionJob
from sprout_hf.tasks.inference.journal import Journal, has_written
from sprout_hf.tasks.inference.tables import SUFFIXES, TableWriter
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.display import progress_bar
from sprout_hf.utils.outputs import one_writer, require_replaceable_file

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128


def added_columns(job: PredictionJob, result: Json) -> Row:
    """Return the cells that a row gets for its `result`."""
    task = job.task
    parts: Row = {}
    value = None
    text = as_in_file(result["text"], task.tags) if "text" in result else None
    with suppress(UnusableRecord):
        value = parse_json(text or "")
    if task.kind == "json":
        marked = {own.key: own.columns for own in task.tags if own.columns}
        keys = [column for columns in marked.values() for column in columns]
        keys += [key for key in keys_of(task.schema or {}) if key not in marked]
        parts = {key: value.get(key) if isinstance(value, dict) else None for key in keys}
    elif task.kind == "tool_calls" or task.tools:
        lists = {key: [call[key] for call in result.get("calls", ())] for key in ("name", "arguments")}
        parts = {key: items[0] if len(items) == 1 else items or None for key, items in lists.items()}
    return {
        job.column: text,
        **{f"{job.column}.{key}": part for key, part in parts.items()},
        job.probability_column: result.get("probability"),
        f"{job.column}_cut_off": result.get("remark") == CUT,
        f"{job.column}_input_cut": result.get("input_cut", False),
        f"{job.column}_invalid": result.get("invalid"),
        f"{job.column}_refusal": result.get("refusal"),
    }


def predict_file(job: PredictionJob, out: Path) -> int:
    """Write `out`, and return its number of rows. The same call resumes, and asks again for any refused rows."""
    if out.suffix.lower() not in SUFFIXES:
        raise SproutError(f"--out must end in {', '.join(SUFFIXES)}, or be a folder's name without a dot")
    requests, writer = job.requests, TableWriter(out.suffix.lower())
    journal_path = out.with_name(f"{out.name}.partial")
    require_replaceable_file(out, is_ours=lambda path: has_written(journal_path, path), inputs=[requests.path])
    total = survey(job, writer)
    job.predictor.load()
    out.parent.mkdir(parents=True, exist_ok=True)
    with one_writer(out.with_name(f".{out.name}.lock"), out):
        settings = job.settings()
        journal = Journal(journal_path, settings)
        job.complete(journal, total)
        if requests.sha256() != settings["the file"]:
            raise SproutError(f"{requests.path} changed while it was read; delete {journal.path} and start again")
        _write(out, job, journal, writer)
        has_prediction = any("text" in result for result in journal)
        if not journal.refused:
            journal.path.unlink()
    if not has_prediction:
        raise SproutError(f"every answer failed the labels or the schema; see the column {job.column}_invalid in {out}")
    return total


def survey(job: PredictionJob, writer: TableWriter) -> int:
    """Call `survey_rows`, and show the notes on how the file was read."""
    total = survey_rows(job, job.requests.written(), writer)
    for line in job.requests.notes.lines():
        logger.warning("Note: %s", line)
    return total


def survey_rows(job: PredictionJob, rows: Iterable[Row], writer: TableWriter) -> int:
    """Show the job's `rows` to `writer`, so that it knows the column types, and return their number."""
    requests, total = job.requests, 0
    with progress_bar("Reading", None, "row") as bar:
        for chunk in in_chunks(rows, _CHUNK_ROWS):
            writer.survey(chunk)
            total += len(chunk)
            bar.update(len(chunk))
    writer.require_room(total)
    taken = set(map(normalise_key, writer.types)) & set(map(normalise_key, added_columns(job, {})))
    if taken:
        raise SproutError(f"{requests.path} already has a column {min(taken)!r}; choose another --prediction_column")
    return total


def added_rows(job: PredictionJob, journal: Journal) -> Iterator[Row]:
    """Yield the cells that each row gets. A column that marks a problem is left out if no row has that problem."""
    remarks = {result.get("remark") for result in journal}
    marks = {f"{job.column}_cut_off": CUT, f"{job.column}_invalid": INVALID, f"{job.column}_refusal": REFUSED}
    unneeded = {name for name, remark in marks.items() if remark not in remarks}
    if not any("input_cut" in result for result in journal):
        unneeded.add(f"{job.column}_input_cut")
    for result in journal:
        yield {name: cell for name, cell in added_columns(job, result).items() if name not in unneeded}


def _write(out: Path, job: PredictionJob, journal: Journal, writer: TableWriter) -> None:
    from_csv = set(writer.types) if suffix_of(job.requests.path) == ".csv" else set()
    for cells in in_chunks(added_rows(job, journal), _CHUNK_ROWS):
        writer.survey(cells)
    rows = (row | cells for row, cells in zip(job.requests.written(), added_rows(job, journal), strict=True))
    with staged_file(out) as staging:
        writer.write(staging, rows, from_csv)
        # This is checked again, after what may be hours.
        require_replaceable_file(out, is_ours=lambda path: has_written(journal.path, path), inputs=())
        if journal.refused:
            journal.add({"written": sha256_of(staging)})
    if writer.guarded:
        logger.warning(
            "Note: %d cells start with an added ', so that they open as text and not as a formula.", writer.guarded
        )
