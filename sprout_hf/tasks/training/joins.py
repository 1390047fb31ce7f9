"""Join two rows of tags into one, which has the text and the tags of both.

A model that writes its tags one after another learns which of them go together, and then misses one in a combination
that it has not seen, such as last month's tag beside this month's. Joined rows show it all combinations.
"""

from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.data.records import as_text
from sprout_hf.tasks.definition.shortening import names_and_cells, shortened
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tokenization.rows import Row, answer_of, message
from sprout_hf.tokenization.sequences import RowTokenizer

_JOINED_SHARE = 0.5  # of the rows, in each epoch
_USES_OF_AN_EXCLUSIVE_TAG = 10


class RowJoins:
    """Joins the `rows` of a `task` whose whole answer is tags. No join gives a prompt whose hash is `forbidden`."""

    def __init__(self, rows: Sequence[Row], task: Task, forbidden: Container[int], row_tokenizer: RowTokenizer) -> None:
        self.rows, self.task, self.forbidden, self.row_tokenizer = rows, task, forbidden, row_tokenizer
        (self.tag_set,) = task.tags
        self.tags = [self.tag_set.in_answer(answer_of(row) or "") for row in rows]
        # A common tag that always stands alone, such as "other", would be wrong beside another.
        combined = {tag for tags in self.tags if len(tags) > 1 for tag in tags}
        uses = Counter(tag for tags in self.tags for tag in tags if tag not in combined)
        self.exclusive = {tag for tag, count in uses.items() if count >= _USES_OF_AN_EXCLUSIVE_TAG}

    def joined(self, index: int, rng: np.random.Generator) -> Row:
        """Return the row `index`, alone or joined with a random other."""
        row = self.rows[index]
        if rng.random() >= _JOINED_SHARE:
            return row
        other = int(rng.integers(len(self.rows)))
        tags = self.tag_set.in_order([*self.tags[index], *self.tags[other]])
        if self.exclusive.intersection(tags):
            return row
        pair = [row, self.rows[other]]
        if rng.random() < 0.5:
            pair.reverse()
        joined = row | {
            "prompt": [*row["prompt"][:-1], message("user", self._joined_text(pair))],
            "completion": [message("assistant", as_text(self.tag_set.as_value(tags)))],
        }
        is_too_long = shortened(joined, self.task, self.row_tokenizer) is not joined
        return row if is_too_long or prompt_hash(joined) in self.forbidden else joined

    def _joined_text(self, pair: Sequence[Row]) -> str:
        """Join the rows' messages, cell by cell if they have several columns."""
        cells: dict[str, dict[str, None]] = {}
        for row in pair:
            parts = ["", *names_and_cells(row["prompt"][-1]["content"], self.task)]
            for name, cell in zip(parts[::2], parts[1::2], strict=True):
                if cell.strip():
                    cells.setdefault(name, {})[cell.strip()] = None
        columns = [f"{name.strip()}: " for name in self.task.columns.get("prompt", "").split("+")]
        return "\n".join(name + " ".join(cells[name]) for name in ["", *columns] if name in cells)
