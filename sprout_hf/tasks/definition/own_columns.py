"""The columns that a row has beside its prompt and its answer, such as an id or a language."""

from collections.abc import Mapping

from sprout_hf.data.cells import cell_text
from sprout_hf.data.columns import ANSWER_NAMES
from sprout_hf.data.formats import CONTEXTS, CONVERSATIONS, PROMPTS, SYSTEMS
from sprout_hf.data.records import Record, as_written, normalise_key
from sprout_hf.tokenization.rows import TEMPLATE_COLUMNS

OWN_COLUMNS = "own_columns"  # a run's held-out rows keep theirs under this key

_LONGEST_CELL = 200  # characters
_READ_BY_NAME = {*PROMPTS, *ANSWER_NAMES, *CONVERSATIONS, *CONTEXTS, *SYSTEMS, *TEMPLATE_COLUMNS, "text"}


def own_columns(record: Record, mapping: Mapping[str, str]) -> dict[str, str]:
    """Return a record's short cells as text, but none that is its whole prompt or answer under `--columns`."""
    cells = as_written(record.value) if isinstance(record.value, dict) else {}
    if isinstance(cells.get(OWN_COLUMNS), dict):
        cells, mapping = cells[OWN_COLUMNS], {}
    read = set(map(normalise_key, mapping.values())) or _READ_BY_NAME
    texts = {str(name): cell_text(cell) for name, cell in cells.items() if normalise_key(name) not in read}
    return {name: text for name, text in texts.items() if len(text) <= _LONGEST_CELL}
