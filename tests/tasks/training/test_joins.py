import numpy as np
from helpers import assistant, user

from sprout_hf.data.holdout import prompt_hash
from sprout_hf.tasks.definition.tags import TagSet
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.training.joins import RowJoins
from sprout_hf.tokenization.sequences import RowTokenizer

ROWS = [
    {"prompt": [user("Body: Money back")], "completion": [assistant("refund")]},
    {"prompt": [user("Title: Help\nBody: The door")], "completion": [assistant("login")]},
]
FIRST, SECOND = "Title: Help\nBody: Money back The door", "Title: Help\nBody: The door Money back"


def versions(tokenizer, forbidden=(), rows=ROWS):
    tags = [TagSet(["login", "refund"], separator=";")]
    task = Task("tags", columns={"prompt": "Title+Body"}, tags=tags)
    joins = RowJoins(
        rows, task, {prompt_hash({"prompt": [user(text)]}) for text in forbidden}, RowTokenizer(tokenizer, 99)
    )
    rows = [joins.joined(0, np.random.default_rng(seed)) for seed in range(50)]
    return {(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows}


def test_rows_are_joined_cell_by_cell_with_the_tags_of_both(tokenizer):
    assert versions(tokenizer) == {("Body: Money back", "refund"), (FIRST, "login;refund"), (SECOND, "login;refund")}


def test_a_tag_that_always_stands_alone_is_not_joined(tokenizer):
    assert versions(tokenizer, rows=ROWS * 10) == {("Body: Money back", "refund")}


def test_no_join_gives_a_held_out_prompt(tokenizer):
    assert versions(tokenizer, [FIRST]) == {("Body: Money back", "refund"), (SECOND, "login;refund")}
