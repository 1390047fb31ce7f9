"""A dataset that is passed to a trainer is read as the same rows would be from a file."""

import json

import pytest
from helpers import assistant, user
from reading import read_split

from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.tokenization.trl_rows import rows_for

Q, A, B = user("Tea?"), assistant("Yes."), assistant("No.")
TOOLS = [{"type": "function", "function": {"name": "brew"}}]
CALL = {"type": "function", "function": {"name": "brew", "arguments": '{"cups": 2}'}}
ROWS = {
    "supervised": [
        {"text": "Some text."},
        {"prompt": "Tea?", "completion": "Yes."},
        {"prompt": [Q], "completion": [A], "tools": None},
        {"messages": [{"role": "system", "content": "Be brief."}, Q, A, Q, B | {"weight": 0}]},
        {"conversations": [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Yes."}]},
        {"messages": [Q | {"tool_calls": None}, assistant(None) | {"tool_calls": [CALL]}], "tools": json.dumps(TOOLS)},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
    ],
    "preference": [
        {"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "Tea?", "chosen": [Q, A], "rejected": [Q, B]},
    ],
    "unpaired": [{"prompt": [Q], "completion": [B], "label": False}, {"prompt": [Q], "chosen": [A], "rejected": [B]}],
    "text": [{"text": "Some text."}, {"messages": [Q, A, Q, B]}],
}


@pytest.mark.parametrize(("purpose", "row"), [(purpose, row) for purpose, rows in ROWS.items() for row in rows])
def test_each_of_trls_formats_gives_the_rows_of_the_file_reader(purpose, row):
    assert rows_for(purpose, row) == read_split([row], purpose)[0] != []


@pytest.mark.parametrize(
    ("purpose", "row", "cause"),
    [
        ("supervised", {"question": "Tea?"}, "it has no 'messages'"),
        ("supervised", {"prompt": "Tea?", "completion": " "}, "the answer is empty"),
        ("supervised", {"prompt": "Tea?", "completion": "Yes.", "label": False}, "labelled false"),
        ("supervised", {"messages": []}, "neither a string nor a list"),
        ("preference", {"prompt": "Tea?", "chosen": "Yes.", "rejected": "Yes."}, "are the same"),
        ("preference", {"chosen": [Q, A], "rejected": [user("Coffee?"), B]}, "differ before"),
        ("unpaired", {"prompt": "Tea?", "completion": "Yes."}, "it has no 'label'"),
    ],
)
def test_a_row_that_cannot_be_trained_is_refused(purpose, row, cause):
    with pytest.raises(UnusableRecord, match=cause):
        rows_for(purpose, row)
