"""Answer one or many files into a folder of Parquet parts. The processes of `accelerate launch` share the work.

A part is a fixed range of the rows, and appears only when it is complete. So the folder is the job's whole state, and
any number of processes can go on with it.
"""

import atexit
import glob
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm import tqdm

from sprout_hf.data.locations import data_files_in, visible_files
from sprout_hf.data.records import normalise_key
from sprout_hf.errors import SproutError
from sprout_hf.loading.devices import best_device
from sprout_hf.storage import Json, is_staging, read_json, staged_file, write_json, write_text
from sprout_hf.tasks.inference.jobs import LOCAL_CHUNK_ROWS, PredictionJob, Record
from sprout_hf.tasks.inference.predict import added_columns, survey_rows
from sprout_hf.tasks.inference.predictor import Predictor
from sprout_hf.tasks.inference.prompts import INPUT_WAS_CUT
from sprout_hf.tasks.inference.requests import NoRows, as_in_its_file
from sprout_hf.tasks.inference.tables import TableWriter
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.utils.arrow import in_chunks
from sprout_hf.utils.display import counted, listed, progress_bar
from sprout_hf.utils.outputs import one_writer, require_writable

logger = logging.getLogger(__name__)

# Readers of a Parquet folder skip the names that start with a dot or an underscore.
JOB_FILE, SUCCESS_FILE, _LOCK_FILE = ".predicting.json", "_SUCCESS", ".lock"
_PLACE = {"input_file": pa.string(), "input_row": pa.int64()}
_FEWEST_PARTS, _MOST_CHUNKS = 256, 32  # a part grows up to 32 chunks, as long as that leaves 256 parts


class _InputRow(NamedTuple):
    job: PredictionJob
    place: int  # in its file
    record: Record


class Processes:
    """The processes of this job, which is one unless a launcher has started several."""

    def __init__(self, device: str | None) -> None:
        self.count, self.rank = int(os.environ.get("WORLD_SIZE", 1)), 0
        if self.count > 1:
            state = PartialState(cpu=(device or best_device()) == "cpu")
            self.rank = state.process_index
            atexit.register(state.destroy_process_group)  # a gloo thread that outlives Python can abort the process

    def gather(self, value: object) -> list:
        """Wait for the other processes, and return the `value` of each. This fails if one of them has died."""
        return gather_object([value]) if self.count > 1 else [value]


def predict_parts(predictor: Predictor, name: str, out: Path) -> int:
    """Answer the file, folder or glob `name` into the folder `out`, and return the number of rows."""
    if predictor.options.base_url:
        raise SproutError("a server's answers go to one file, so --out must end in .csv, .jsonl, .parquet or .xlsx")
    _require_ours(out)
    processes = Processes(predictor.device_options.device)
    parts = _Parts(predictor, _input_files(name, out), out)
    predictor.load()
    parts.require_a_prompt()
    settings, *others = processes.gather(parts.settings())
    different = [name for other in others for name in _differences(other, settings)]
    if different:  # each process cuts the input into parts by itself, so rows would be lost or answered twice
        raise SproutError(f"{different[0]} differs between the processes; give all the same files, flags and --dtype")
    with ExitStack() as lock:
        missing = []
        if processes.rank == 0:
            out.mkdir(parents=True, exist_ok=True)
            lock.enter_context(one_writer(out / _LOCK_FILE, out))
            missing = parts.begin(settings)
        missing = processes.gather(missing)[0]
        if not all(processes.gather((out / JOB_FILE).exists())):
            raise SproutError(f"not every process sees the same {out}; put it on a shared file system")
        remarks = parts.answer(missing, processes)
        if any(processes.gather(parts.input_has_changed())):
            raise SproutError(f"the input changed while it was read; delete {out} and start again")
        if processes.rank == 0:
            write_text(out / SUCCESS_FILE, "")
    for remark, count in remarks.items():
        logger.warning("Note: %s: %s", counted(count, "row"), remark)
    return parts.total


def _differences(recorded: Json, settings: Json) -> list[str]:
    return [name for name, value in settings.items() if recorded.get(name) != value]


def _require_ours(out: Path) -> None:
    require_writable(out)
    names = {path.name for path in out.iterdir() if not is_staging(path)} if out.is_dir() else set()
    if out.is_file() or (names - {_LOCK_FILE} and JOB_FILE not in names):
        raise SproutError(f"{out} already exists and is not empty; choose another output folder")


def _input_files(name: str, out: Path) -> list[Path]:
    """Return the data files of a file, a folder or a glob. One that has several names, through links, comes once."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    found: list[Path] = []
    seen: list[Path] = []
    for match in matches:
        found += [match / own for own in data_files_in(match)] if match.is_dir() else [match]
        seen += [match / own for own in visible_files(match)]
    files = {file.resolve(): file for file in _outside(out, found)}
    if not files:
        raise SproutError(f"{name}: no such file, and no folder or pattern with a data file")
    skipped = sorted({str(file) for file in _outside(out, seen) if file.resolve() not in files})
    if skipped:
        logger.warning("Note: skipped as documentation, a link or an unsupported type: %s", listed(skipped))
    return list(files.values())


def _outside(folder: Path, files: Sequence[Path]) -> list[Path]:
    return [file for file in files if not file.resolve().is_relative_to(folder.resolve())]


def _jobs_for(predictor: Predictor, files: Sequence[Path]) -> list[PredictionJob]:
    jobs, empty = [], []
    for file in files:
        try:
            jobs.append(PredictionJob(predictor, str(file)))
        except NoRows:
            empty.append(str(file))
    if not jobs:
        raise SproutError(f"there are no rows in {listed(empty)}")
    if empty:
        logger.warning("Note: there are no rows in %s", listed(empty))
    return jobs


class _Parts:
    """The rows of all `files`, in parts of one size. Every part has the same columns, of the same types."""

    def __init__(self, predictor: Predictor, files: Sequence[Path], out: Path) -> None:
        self.jobs, self.out = _jobs_for(predictor, files), out
        # A file goes by its name within this folder, so that it does not matter how the input's path was written.
        root = os.path.commonpath([file.resolve().parent for file in files])
        self._names = {job: job.requests.path.resolve().relative_to(root).as_posix() for job in self.jobs}
        self._first_hashes = self._hashes()  # before the rows are counted, so that any later change shows
        self.writer, self.column = TableWriter(".parquet"), predictor.options.prediction_column
        self._spellings: dict[str, str] = {}
        self.total = sum(
            survey_rows(job, map(self._with_first_spellings, job.requests.written()), self.writer) for job in self.jobs
        )
        for line in dict.fromkeys(line for job in self.jobs for line in job.requests.notes.lines()):
            logger.warning("Note: %s", line)
        taken = {*self.writer.types, self.column} & _PLACE.keys()
        if taken:
            raise SproutError(
                f"the output needs the column {min(taken)!r} for a row's place in the input; rename yours"
            )
        self.writer.types |= _PLACE | _added_types(self.jobs[0])
        self.size = LOCAL_CHUNK_ROWS * min(_MOST_CHUNKS, max(1, self.total // (LOCAL_CHUNK_ROWS * _FEWEST_PARTS)))

    def path(self, part: int) -> Path:
        return self.out / f"part-{part:06d}.parquet"

    def require_a_prompt(self) -> None:
        first = ""
        for job, _, (line, record) in self._rows():
            try:
                job.predictor.prompt(job.requests, record)
                return
            except UnusableRecord as problem:
                first = first or f"{job.requests.path}, line {line}: {problem.cause}"
        raise SproutError(f"the input has no usable prompt (first: {first})")

    def settings(self) -> Json:
        """Return all that decides the parts, as it reads back from JSON."""
        settings = {name: value for name, value in self.jobs[0].settings().items() if name != "the file"}
        return json.loads(json.dumps({"the input": self._first_hashes, **settings, "the size of a part": self.size}))

    def begin(self, settings: Json) -> list[int]:
        """Record the job, or check that it is the recorded one. Return the numbers of the parts that are missing."""
        parts = range(math.ceil(self.total / self.size))
        if any(self.out.glob("part-*.parquet")):
            changed = _differences(read_json(self.out / JOB_FILE)["predicting"], settings)
            if changed:
                raise SproutError(f"cannot resume {self.out}: {', '.join(changed)} changed; choose another --out")
        write_json(self.out / JOB_FILE, {"predicting": settings})
        missing = [part for part in parts if not self.path(part).exists()]
        if missing:
            (self.out / SUCCESS_FILE).unlink(missing_ok=True)
        if 0 < len(missing) < len(parts):
            logger.info("Resuming with %s of %s.", f"{len(missing):,}", counted(len(parts), "part"))
        return missing

    def input_has_changed(self) -> bool:
        return self._hashes() != self._first_hashes

    def _hashes(self) -> list[list[str]]:
        return [[self._names[job], job.requests.sha256()] for job in self.jobs]

    def answer(self, missing: list[int], processes: Processes) -> Counter[str]:
        """Write this process's share of the `missing` parts, and count the remarks on the rows of all processes.

        The processes meet after each part, so that they notice if one has died.
        """
        own = set(missing[processes.rank :: processes.count])
        shares = ((part, rows) for part, rows in enumerate(in_chunks(self._rows(), self.size)) if part in own)
        remarks: Counter[str] = Counter()
        done = self.total - self._count(missing)
        with progress_bar("Predicting", self.total, "row", initial=done) as bar:
            for start in range(0, len(missing), processes.count):
                has_part = start + processes.rank < len(missing)
                found = self._write(*next(shares), bar) if has_part else Counter()
                remarks = sum(processes.gather(found), remarks)
                done += self._count(missing[start : start + processes.count])
                bar.update(done - bar.n)
        return remarks

    def _count(self, parts: Sequence[int]) -> int:
        return sum(min(self.size, self.total - part * self.size) for part in parts)

    def _rows(self) -> Iterator[_InputRow]:
        for job in self.jobs:
            for place, record in enumerate(job.requests):
                yield _InputRow(job, place, record)

    def _write(self, part: int, rows: Sequence[_InputRow], bar: tqdm) -> Counter[str]:
        results: list[Json] = []
        for job, numbered in groupby(enumerate(rows, part * self.size), key=lambda pair: pair[1].job):
            for chunk in in_chunks(numbered, LOCAL_CHUNK_ROWS):
                results += job.answer_locally({number: row.record for number, row in chunk}, bar)
        with staged_file(self.path(part)) as staging:
            self.writer.write(staging, map(self._cells, rows, results))
        remarks = Counter(result["remark"] for result in results if "remark" in result)
        return remarks + Counter(INPUT_WAS_CUT for result in results if "input_cut" in result)

    def _cells(self, row: _InputRow, result: Json) -> Row:
        place = {"input_file": self._names[row.job], "input_row": row.place}
        problem = {} if "text" in result else {f"{self.column}_refusal": result["where"]}
        cells = self._with_first_spellings(as_in_its_file(row.record[1]))
        return cells | place | added_columns(row.job, result) | problem

    def _with_first_spellings(self, row: Row) -> Row:
        """Give each column the name that it first had, so that `Message` and `MESSAGE` in two files are one column."""
        cells: Row = {}
        for name, cell in row.items():
            first = self._spellings.setdefault(normalise_key(name), name)
            would_collide = first in row or first in cells
            cells[name if would_collide else first] = cell
        return cells


def _added_types(job: PredictionJob) -> dict[str, pa.DataType | None]:
    """Return the types of the added columns. A JSON field is text, since a later part may hold any value in it."""
    names = [name for name in added_columns(job, {}) if name != f"{job.column}_invalid"]
    known = {job.probability_column: pa.float64()}
    known |= {f"{job.column}_{flag}": pa.bool_() for flag in ("cut_off", "input_cut")}
    return {name: known.get(name) for name in names}
