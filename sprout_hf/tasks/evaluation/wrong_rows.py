"""Write the rows that a model got wrong as a file of corrections."""

import logging
from pathlib import Path

from sprout_hf.data.corrections import correction_row
from sprout_hf.data.records import normalise_key
from sprout_hf.storage import Json, staged_file
from sprout_hf.tasks.evaluation.suite import Suite
from sprout_hf.tasks.inference.tables import TableWriter
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS

logger = logging.getLogger(__name__)


def write_wrong_rows(path: Path, suite: Suite, samples: list[Json], model: str) -> None:
    """Write the rows that the model got wrong. The most certain come first, since those are often mislabelled."""
    wrong = [sample for sample in samples if sample["answer"] and not sample["is_right"]]
    rows = []
    for sample in sorted(wrong, key=lambda sample: -(sample["probability"] or 0)):
        prompt = suite.prompts[sample["row"]]
        shown = {"expected": sample["answer"], "predicted": sample["prediction"], "probability": sample["probability"]}
        row = correction_row(prompt.for_task(suite.task).row(), shown, None, model)
        taken = {*row, "system", *TEMPLATE_COLUMNS}  # training would read a column of such a name
        own = {
            f"own {name}" if normalise_key(name) in taken else name: cell for name, cell in prompt.own_columns.items()
        }
        rows.append(own | row)
    writer = TableWriter(path.suffix.lower())
    writer.survey(rows)
    with staged_file(path) as staging:
        writer.write(staging, rows)
    logger.info(
        "Wrote %d wrong rows to %s. Fill in corrected_answer, and train on it beside your data.", len(rows), path
    )
