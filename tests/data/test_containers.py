import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sprout_hf import SproutError
from sprout_hf.data.records import MAX_RECORD_CHARS
from sprout_hf.stories.reading import StoryCorpus, StoryOptions

ROWS = [("007", "NA"), ("Café, “quoted”; 1,5", 'Say "hi"\nthen go'), ("null", "1.50")]


def read(name, content=None, purpose="any", **options):
    """The rows of a file, and what was dropped."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus, drops = StoryCorpus([name], purpose, StoryOptions(validation_fraction=0, **options)), []
    corpus.on_drop = drops.append
    return [example.row for example in corpus.examples("train")], drops


def exchanges(name, content=None, **options):
    rows, drops = read(name, content, **options)
    assert not drops
    return [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows]


def as_table(rows, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def as_dicts(rows):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in rows]


WRITERS = {
    "a.csv": as_table,
    "semicolons.csv": lambda rows: as_table(rows, delimiter=";"),
    "a.tsv": lambda rows: as_table(rows, delimiter="\t"),
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in as_dicts(rows)),
    "a.json": lambda rows: json.dumps(as_dicts(rows), indent=2, ensure_ascii=False),
    "wrapped.json": lambda rows: json.dumps({"data": as_dicts(rows)}),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in as_dicts(rows)),
}
SAVERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", WRITERS)
def test_files_as_people_save_them(name, saver):
    assert exchanges(name + ".gz" * (saver == "gzip"), SAVERS[saver](WRITERS[name](ROWS))) == ROWS


cell = st.text(st.characters(codec="utf-8", exclude_characters="\r\x00"), min_size=1)
cell = cell.filter(lambda text: "<|" not in text).map(lambda text: f"a{text}z")  # control tokens are dropped


@settings(
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=5, unique=True))
def test_what_is_written_is_read_back(rows):
    for name, writer in WRITERS.items():
        assert exchanges(name, writer(rows)) == rows
    pq.write_table(pa.Table.from_pylist(as_dicts(rows)), "a.parquet")
    assert exchanges("a.parquet") == rows


def test_a_spreadsheet_with_a_title_loose_headers_and_empty_rows():
    body = as_table([*ROWS[:1], ("", ""), (), *ROWS[1:]], (" PROMPT ", "Completion"), delimiter=";")
    assert exchanges("a.csv", f'sep=;\nText\n"My data, 2026";\n\n{body}') == ROWS
    assert exchanges("a.txt", as_table(ROWS, delimiter="\t").encode("utf-16")) == ROWS
    assert exchanges("a.tsv", 'prompt\tcompletion\n"Hi" he said\tok\n') == [('"Hi" he said', "ok")]


def test_json_numbers_stay_as_written():
    assert exchanges("a.jsonl", '{"prompt": 7, "completion": 1.50}') == [("7", "1.50")]


def test_a_json_array_larger_than_the_buffer_keeps_its_lines():
    rows = [{"prompt": f"{i}", "completion": "x" * 3000 * (i != 900)} for i in range(1000)]
    kept, (drop,) = read("a.json", "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    assert (len(kept), drop.line) == (999, 902)


@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|>\r\n\r\n"])
def test_stories_are_split_however_the_separator_stands(between):
    stories = [f"A cat number {i} sat.\nIt purred." + " More." * 900 for i in range(120)]
    rows, drops = read("a.txt", between.join(stories), "text")
    assert [row["text"] for row in rows] == stories and not drops


def test_each_bad_row_is_dropped_with_its_line():
    good = b'{"prompt": "\xc3\xa9%d", "completion": "b"}\n'
    bad = [
        b"{oops\n",
        b"[1]\n",
        b'{"prompt": "a"}\n',
        b'{"prompt": "\xff", "completion": "b"}\n',
        b"[" * 99_999 + b"\n",
    ]
    bad += [b'{"prompt": "a", "completion": "b", "x": ' + b"[" * 40 + b"]" * 40 + b"}\n"]
    rows, drops = read("a.jsonl", b"".join(good % i + line for i, line in enumerate(bad)))
    assert len(rows) == 6 and [drop.line for drop in drops] == [2, 4, 6, 8, 10, 12]
    assert "nested" in drops[4].cause and "nested" in drops[5].cause

    rows, drops = read("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\ng\nh,i\n"j,k\nl,m\n')
    assert len(rows) == 2 and [drop.line for drop in drops] == [4, 5, 7] and "lines 7-8" in drops[2].cause


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", '[{"prompt": "a", "completion": "b"},\n{"prompt": "c', "line 2: invalid JSON"),
        ("a.json", '[{"prompt": "a", "completion": "b"}', "ends before its list"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "more follows"),
        ("a.json", "[" * 99_999, "nested"),
        ("a.csv", "prompt,Prompt\na,b", "appears twice"),
        ("a.xlsx", b"PK\x03\x04rest", "save its table as CSV"),
        ("a.txt", bytes(range(256)) * 9, "not a text file"),
        ("a.parquet", b"PAR1 cut", "cannot read"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 999)[:-20], "cannot read"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused(name, content, cause):
    with pytest.raises(SproutError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n"), ("a.txt", "")]
)
def test_the_record_limit(name, start):
    with pytest.raises(SproutError, match="over the limit"):
        read(name, start + "x" * (MAX_RECORD_CHARS + 2_000_000))
