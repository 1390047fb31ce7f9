import csv
import gzip
import io
import json
from datetime import datetime
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather
from reading import read_split

from sprout_hf import SproutError
from sprout_hf.data.opening import open_data
from sprout_hf.data.records import MAX_RECORD_CHARS
from sprout_hf.stories.options import DataOptions

ROWS = [("007", "NA"), ("Café, “quoted”; 1,5", 'Say "hi"\nthen go'), ("null", "1.50")]


def read(name, content=None, purpose="any", **options):
    """The rows of a file, and what was dropped."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows, account = read_split(name, purpose, validation_fraction=0, **options)
    return rows, account.drops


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
    # A few bytes with a control character among them look like no text, and the error then asks for --encoding.
    has_controls = any(char < " " and char not in "\t\n" for row in rows for char in "".join(row))
    for name, writer in WRITERS.items():
        assert exchanges(name, writer(rows), encoding="utf-8" if has_controls else None) == rows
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
    rows, drops = read("a.jsonl", b"".join(good % i + line for i, line in enumerate(bad)), encoding="utf-8")
    assert len(rows) == 6 and [drop.line for drop in drops] == [2, 4, 6, 8, 10, 12]
    assert "nested" in drops[4].cause and "nested" in drops[5].cause

    rows, drops = read("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\ng\nh,i\n"j,k\nl,m\n', quoting="standard")
    assert len(rows) == 2 and [drop.line for drop in drops] == [4, 5, 7, 8] and "lines 7-8" in drops[2].cause


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", '[{"prompt": "a", "completion": "b"},\n{"prompt": "c', "line 2: invalid JSON"),
        ("a.json", '[{"prompt": "a", "completion": "b"}', "ends before its list"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "more follows"),
        ("a.json", "[" * 99_999, "nested"),
        ("a.csv", "prompt,Prompt\na,b", "appears twice"),
        ("a.xlsx", b"PK\x03\x04rest", "cannot read"),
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


def notes(name, **options):
    _, account = read_split(name, validation_fraction=0, **options)
    return "\n".join(account.notes.lines())


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy u řeky."),
        ("cp1251", "Маленькая лиса живёт в тёмном лесу у реки."),
        ("cp1253", "Η μικρή αλεπού ζει στο σκοτεινό δάσος."),
        ("cp932", "小さなきつねは森の中に住んでいます。"),
        ("gb18030", "小狐狸住在森林里，它每天都很快乐。"),
        ("cp949", "작은 여우는 숲 속에 살고 있습니다."),
        ("mac-roman", "It’s the fox’s “café” — isn’t it?"),
    ],
)
def test_a_spreadsheets_code_page_is_found_and_named(encoding, text):
    assert exchanges("a.csv", as_table([("q", text)]).encode(encoding)) == [("q", text)]
    assert "--encoding" in notes("a.csv")


def test_the_encoding_can_be_named_and_may_show_only_late():
    assert exchanges("a.csv", as_table([("q", "лиса")]).encode("koi8-r"), encoding="koi8-r") == [("q", "лиса")]
    rows = [*((f"q{i}", "plain " * 50) for i in range(2000)), ("last", "It’s a café.")]
    assert exchanges("a.csv", as_table(rows).encode("cp1252")) == rows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoding": "klingon"}, "unknown encoding"),
        ({"sheet": "One"}, "--sheet is for a workbook"),
        ({"quoting": "none"}, "--quoting is for a table"),
        ({"dataset_config": "en"}, "no configuration 'en'"),
        ({"dataset_train_split": "big"}, "no split 'big'"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options, cause):
    with pytest.raises(SproutError, match=cause):
        read("a.jsonl", '{"text": "a"}', **options)


def test_indentation_survives_every_container():
    rows = [("Fill in:", "    return 1"), ("  And:", "\tpass\n\n")]
    for name, writer in WRITERS.items():
        assert exchanges(name, writer(rows)) == rows
    assert exchanges("a.csv", 'prompt, completion\nq, "a, b"\n') == [("q", "a, b")]
    assert read("a.txt", "\n    x = 1\n    y = 2\n", derive_instructions=False)[0] == [{"text": "    x = 1\n    y = 2"}]


def test_a_stray_quote_never_takes_other_rows():
    rows = [("a", '"Wait, said Ann.'), ("b", "two"), ("c", 'Go on."'), ("d", '"No"')]
    lines = ["prompt|completion", *map("|".join, rows)]
    assert exchanges("a.tsv", "\n".join(lines).replace("|", "\t")) == rows and "line 2" in notes("a.tsv")
    for content in ('a,1\nb,"2\nc,3\nd,4\n', 'a,1\nb,"2\nc,3"\nd,4\n', 'a,1\nb,"2\nc,3\nd,"4"\n'):
        with pytest.raises(SproutError, match=r"line 3: a quote.*--quoting none"):
            read("a.csv", f"prompt,completion\n{content}")
        assert [prompt for prompt, _ in exchanges("a.csv", quoting="none")] == list("abcd")
    table = [("Write a table.", "name\nAnn,3"), ("Write to Bo.", "Dear Bo\nThanks, Ann")]
    assert exchanges("a.csv", as_table(table[:1]), quoting="standard") == table[:1]
    assert exchanges("a.csv", as_table(table)) == table


def test_the_header_is_the_first_row_of_the_table():
    rows = [("It broke", "bug"), ("prompt", "story"), ("Nice", "praise")]
    assert exchanges("a.csv", as_table(rows, ("question", "answer"))) == rows
    assert exchanges("a.txt", as_table(rows)) == rows
    assert exchanges("a.csv", ",prompt,completion\n0,q,a\n") == [("q", "a")] and "'unnamed_1'" in notes("a.csv")
    kept, (drop,) = read("a.csv", "Author,Ann\nprompt,completion\nq,a\n")
    assert len(kept) == 1 and (drop.line, drop.cause) == (1, "it stands above the header in line 2")


def test_workbooks():
    book = openpyxl.Workbook()
    cells = [(7, 0.1 + 0.2), (datetime(2026, 3, 1), True), (13800138000, "    a\nb")]
    for row in [("Answers, 2026",), (), (None, "Prompt", "Completion"), *((None, *own) for own in [*ROWS, *cells])]:
        book.active.append(row)
    book.create_sheet("Empty")
    book.save("a.xlsx")
    assert exchanges("a.xlsx") == [*ROWS, ("7", "0.3"), ("2026-03-01", "TRUE"), ("13800138000", "    a\nb")]

    more = book.create_sheet("More")
    more["B3"], more["C3"], more["B4"], more["C4"], more["B5"] = "question", "answer", "q", "a", "alone"
    book.save("a.xlsx")
    with pytest.raises(SproutError, match=r"'Sheet', 'More'.*--sheet"):
        read("a.xlsx")
    kept, (drop,) = read("a.xlsx", sheet="more")
    assert len(kept) == 1 and (drop.file, drop.line) == ("a.xlsx[More]", 5)


def test_arrow_files_and_saved_datasets():
    rows = Dataset.from_list(as_dicts(ROWS))
    rows.save_to_disk("saved")
    feather.write_feather(rows.data.table, "a.feather")
    for name in ("saved", str(next(Path("saved").glob("*.arrow"))), "a.feather"):
        assert exchanges(name) == ROWS
    DatasetDict(train=rows.select([0]), extra=rows.select([1]), test=rows.select([2])).save_to_disk("splits")
    assert exchanges("splits") == ROWS[:1] and "not read: extra" in notes("splits")
    assert exchanges("splits", dataset_train_split="extra+train") == [ROWS[1], ROWS[0]]


def folder(**files):
    for name, rows in files.items():
        path = Path("in", name.replace("__", "/") + ".csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(as_table([ROWS[index] for index in rows]))


def test_every_file_of_a_folder_is_read_or_named():
    folder(license=[0], notice=[1], train_part1=[2])
    for name in ("LICENSE.txt", "about.md", "photo.png"):
        Path("in", name).write_text("words")
    assert exchanges("in") == ROWS
    assert "not read, as another split or no data: LICENSE.txt, about.md, photo.png" in notes("in")
    assert "one train split: license, notice, train_part1" in notes("in")


def test_different_kinds_of_split_are_never_merged_unasked():
    folder(train_sft=[0], train_prefs=[1], test_sft=[2], test_prefs=[1])
    with pytest.raises(SproutError, match=r"train_prefs, train_sft.*--dataset_train_split"):
        read("in")
    data = open_data(["in"], options=DataOptions(dataset_train_split="train_sft"))
    assert [Path(name).stem for name in data.readings] == ["test_sft", "train_sft"]


def test_a_flag_picks_a_folders_configuration():
    folder(en__train=[0], fr__train=[1])
    assert exchanges("in", dataset_config="fr") == [ROWS[1]]
    configs = [{"config_name": name, "data_files": f"{own}/train.csv"} for name, own in (("one", "en"), ("two", "fr"))]
    Path("in/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    assert exchanges("in", dataset_config="two") == [ROWS[1]]
    with pytest.raises(SproutError, match=r"one.*two"):
        read("in")


def test_plain_text_becomes_a_story_only_with_a_word():
    Path("a.txt").write_text("Water the ferns on Monday.")
    with pytest.raises(SproutError, match="--derive_instructions"):
        read("a.txt")
    assert not notes("a.txt", derive_instructions=False)
    assert read("a.md", "# Ferns\n\n    water()\n")[0] == [{"text": "# Ferns\n\n    water()"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "A.JSONL"])
def test_a_list_in_a_line_of_json_lines_is_a_column_under_any_such_suffix(name):
    rows, drops = read(name, '{"data": [1], "prompt": "q", "completion": "a"}\n' * 2)
    assert [row["completion"][0]["content"] for row in rows] == ["a", "a"] and not drops
