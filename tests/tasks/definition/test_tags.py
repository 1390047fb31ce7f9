import json
import random
from itertools import combinations, permutations, product

import jsonschema
import pytest
from helpers import read_jsonl, sprout, write_jsonl
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer
from tickets import JANUARY, read_csv, tickets, write_csv

import sprout_hf
from sprout_hf.data.opening import open_data
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.schemas import acceptor
from sprout_hf.tasks.definition.stated import TaskDataOptions
from sprout_hf.tasks.definition.tags import TagSet, as_in_file, as_trained, schema_with_tags
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.inference.response_format import ResponseFormat

CITIES = ["york", "leeds", "bath", "hull", "derby"]


def found(rows, column="answer", flag=None, completion=None):
    data = write_jsonl("rows.jsonl", [{"text": prompt, column: answer} for prompt, answer in rows])
    options = TaskDataOptions(columns=f"prompt=text,completion={completion or column}")
    return find_tags(open_data([str(data)], "supervised", options), flag, Task())


def answers_of(run):
    return {
        row["prompt"][0]["content"]: row["completion"][0]["content"]
        for row in read_jsonl(f"{run}/training-sample.jsonl")
    }


@pytest.mark.parametrize("separator", [";", "; ", ", ", "|", " | ", None])
def test_tags_are_recognised_however_they_are_joined(separator):
    (tag_set,) = found((row["body"], separator.join(row["tags"]) if separator else row["tags"]) for row in tickets(60))
    assert (sorted(tag_set.names), tag_set.separator, tag_set.key) == (JANUARY, separator, None)


def routes(rng):
    stops = rng.sample(CITIES, rng.choice([2, 3, 4]))
    return f"from {stops[0]} to {stops[-1]}", ";".join(stops)


def order_numbers(rng):
    orders = rng.sample([f"A-{number}" for number in range(1000, 1008)], rng.choice([1, 1, 2]))
    return f"Where are {' and '.join(orders)}?", orders


NOT_TAGS = {
    "a route": routes,
    "order numbers": order_numbers,
    "yes, today": lambda rng: (
        "When?",
        rng.choice(["yes, today", "yes, later", "no, today", "no, never", "yes", "no"]),
    ),
    "commands": lambda rng: ("Go", ";".join(rng.choices(["left", "right", "up"], k=rng.choice([1, 2, 3])))),
    "a ranking": lambda rng: ("Which first?", rng.sample(CITIES, 3)),
    "numbers": lambda rng: ("Which?", ",".join(map(str, rng.sample(range(5), rng.choice([1, 2]))))),
    "single labels": lambda rng: ("Where?", rng.choice(CITIES)),
    "sentences": lambda rng: ("Hi", f"Well, it is {rng.random()}, or {rng.random()}"),
}


@pytest.mark.parametrize("name", NOT_TAGS)
def test_other_lists_are_not_tags(name):
    rng = random.Random(0)
    assert found([NOT_TAGS[name](rng) for _ in range(100)]) == []


def test_the_flag_states_what_is_not_recognised(tiny, refused):
    rows = [("One", "a/b"), ("Two", "c"), ("Three", "b/a")]
    assert found(rows) == [] and found([(row["body"], row["tags"]) for row in tickets(60)], flag="false") == []
    assert found(rows, flag="true") == found(rows, flag="Answer") == [TagSet(["a", "b", "c"], None, "/")]
    flags = {"model_name_or_path": tiny, "dataset_name": "rows.jsonl", "columns": "prompt=text,completion=answer"}
    assert "no column or key 'topic'" in refused("sft", tags="topic", **flags)


def test_a_files_own_order_is_kept_and_otherwise_the_commonest_tag_comes_first():
    rows = tickets(60) + [{"body": "back", "tags": ["refund"]}] * 30
    assert found((row["body"], sorted(row["tags"])) for row in rows)[0].names == JANUARY
    assert found((row["body"], row["tags"]) for row in rows)[0].names[0] == "refund"


@pytest.mark.parametrize("form", ["text", "list", "list in an object", "text in an object"])
def test_the_grammar_allows_each_set_in_one_way(form):
    names = ["book", "booking", 'a "b" (c)', "é"]
    tag_set = TagSet(names, "tags" if "object" in form else None, None if "list" in form else "; ")
    fields = {"note": {"type": "string"}, "tags": {"type": "string"}, "n": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": ["tags"], "additionalProperties": False}
    schema = None if form == "text" else schema_with_tags(schema, [tag_set])
    accepts = acceptor(Task("json" if schema else "tags", schema=schema, tags=[tag_set]).answer_grammar())

    def written(tags):
        value = list(tags) if "list" in form else "; ".join(tags)
        if form == "text":
            return value or "(none)"
        return json.dumps({"tags": value, "n": 1} if "object" in form else value, ensure_ascii=False)

    allowed = {own for size in range(5) for own in combinations(names, size)}
    candidates = [own for size in range(4) for own in product([*names, "spa"], repeat=size)] + list(permutations(names))
    assert {own for own in candidates if accepts(written(own))} == allowed
    for tags in allowed if schema else ():
        jsonschema.validate(json.loads(written(tags)), schema)
    if "object" in form:
        assert accepts(written([]).replace("{", '{"note": "x", ').replace(', "n": 1', "")) and not accepts('{"n": 1}')


def test_the_most_tags_have_a_grammar():
    names = [f"topic_{number}" for number in range(500)]
    accepts = acceptor(Task("tags", tags=[TagSet(names, separator=";")]).answer_grammar())
    assert accepts(";".join(names[3::40])) and not accepts("topic_7;topic_7")


def test_another_files_way_of_writing_tags_is_read():
    tag_set = TagSet(["late, very", "billing", "refund"], separator=";")
    for written in ("refund;billing", "Refund, billing", '["refund", "billing"]', " refund ;billing;refund;"):
        assert as_trained(written, [tag_set]) == "billing;refund"
    assert as_trained("new, too;late, very", [tag_set]) == "late, very;new, too"
    field = TagSet(["billing", "refund"], "tags")
    assert (
        as_trained('{"sum": 1.50, "tags": "refund;billing"}', [field]) == '{"sum": 1.50, "tags": ["billing", "refund"]}'
    )


def test_a_server_is_asked_for_a_list():
    asked = ResponseFormat(Task("tags", tags=[TagSet(["b", "a"], separator=";")]))
    assert json.loads(asked.as_example("b;a")) == {"answer": ["b", "a"]}
    replies = ('{"answer": ["a", "b", "a"]}', '{"answer": []}', '{"answer": ["c"]}')
    assert list(map(asked.read, replies)) == ["b;a", "(none)", None]


def test_tags_are_trained_in_one_order_and_predicted_as_the_file_has_them(january):
    (tag_set,) = load_task(january).tags
    trained = set(answers_of(january).values())
    assert "(none)" in trained and len({frozenset(answer.split(";")) for answer in trained}) == len(trained)
    rows = tickets(40, seed=1) + [
        {"id": "0", "body": f"cat {word} sun", "lang": "en", "tags": []} for word in ("dog", "hat")
    ]
    sprout("predict", january, write_csv("new.csv", rows), out="out.csv")
    predicted = [row["prediction"] for row in read_csv("out.csv")]
    expected = [";".join(sorted(row["tags"], key=tag_set.names.index)) for row in rows]
    assert sum(map(str.__eq__, predicted, expected)) > 30 and "" in predicted[-2:]


def test_the_scores_are_scikit_learns(january):
    rows = tickets(50, seed=2)
    for row in rows[::4]:
        row["tags"] = ["login", "unknown"]
    report = sprout_hf.evaluate(january, write_csv("test.csv", rows, ", ").as_posix(), progress=False).report
    (model,) = report["models"]
    binarizer = MultiLabelBinarizer(classes=[*JANUARY, "unknown"])
    true = binarizer.fit_transform([own["answer"].split(";") for own in model["samples"]])
    given = binarizer.transform([set(own["prediction"].split(";")) - {"(none)"} for own in model["samples"]])
    assert (true == binarizer.transform([row["tags"] for row in rows])).all()
    for name, average in (("tag_f1", "micro"), ("macro_f1", "macro")):
        expected = precision_recall_fscore_support(true, given, average=average, zero_division=0)[2]
        assert model["scores"][name]["value"] == pytest.approx(expected)
    for tag, *expected in zip(
        binarizer.classes, *precision_recall_fscore_support(true, given, zero_division=0), strict=True
    ):
        assert list(model["tags"][tag].values()) == pytest.approx(expected)
    assert report["main_score"] == "tag_f1" and model["wholly_right"] == (true == given).all(1).sum()
    assert (
        report["baselines"][0]["name"] == "TF-IDF classifier"
        and report["baselines"][0]["tags"]["billing"]["precision"] > 0.6
    )


@pytest.mark.parametrize("other", ["", "+lang"])
def test_a_column_for_each_tag(tiny, other):
    rows = [
        {"body": row["body"], "lang": row["lang"]} | {tag: int(tag in row["tags"]) for tag in JANUARY}
        for row in tickets(60)
    ]
    columns = f"prompt=body,completion={'+'.join(JANUARY)}{other}"
    sprout(
        "sft",
        model_name_or_path=tiny,
        dataset_name=write_csv("wide.csv", rows),
        columns=columns,
        output_dir="run",
        max_steps=2,
    )
    answers, task = answers_of("run"), load_task("run")
    for row in (row for row in rows if row["body"] in answers):
        tags = [tag for tag in JANUARY if row[tag]]
        assert json.loads(answers[row["body"]]) == ({"tags": tags, "lang": row["lang"]} if other else tags)
        cells = {name: str(row[name]) for name in columns.split("=")[-1].split("+")}
        assert json.loads(as_in_file(answers[row["body"]], task.tags)) == cells
    sprout("predict", "run", "wide.csv", out="out.csv")
    assert task.constrained and {row[f"prediction.{tag}"] for row in read_csv("out.csv") for tag in JANUARY} <= {
        "0",
        "1",
    }


def test_json_keeps_its_shape_and_prepared_data_its_tags(tiny):
    rows = [{"prompt": row["body"], "completion": {"id": row["id"], "topics": row["tags"]}} for row in tickets(60)]
    sprout("prepare", write_jsonl("rows.jsonl", rows), out="prepared")
    sprout("sft", model_name_or_path=tiny, dataset_name="prepared", output_dir="run", max_steps=2)
    task, answers = load_task("run"), answers_of("run")
    (tag_set,) = task.tags
    assert (task.kind, task.constrained, tag_set.key) == ("json", True, "topics")
    for row in (row for row in rows if row["prompt"] in answers):
        ordered = sorted(row["completion"]["topics"], key=tag_set.names.index)
        assert json.loads(answers[row["prompt"]]) == row["completion"] | {"topics": ordered}


def test_a_continued_run_keeps_its_kind(tiny, january):
    single = [row | {"tags": row["tags"][:1]} for row in tickets(30, seed=3)]
    sprout(
        "sft", model_name_or_path=january, dataset_name=write_csv("single.csv", single), output_dir="tags", max_steps=1
    )
    flags = {"dataset_name": january.with_name("january.csv"), "max_steps": 1, "eval_strategy": "no"}
    sprout(
        "sft",
        model_name_or_path=tiny,
        columns="prompt=body,completion=tags",
        tags="false",
        output_dir="labels",
        **flags,
    )
    sprout("sft", model_name_or_path="labels", output_dir="still-labels", **flags)
    assert [load_task(run).kind for run in ("tags", "labels", "still-labels")] == ["tags", "labels", "labels"]


def test_a_file_that_is_mostly_blank_has_yet_to_be_labelled(tiny):
    rows = [row if number < 40 else row | {"tags": []} for number, row in enumerate(tickets(100))]
    flags = {"columns": "prompt=body,completion=tags", "max_steps": 1, "validation_fraction": 0}
    sprout("sft", model_name_or_path=tiny, dataset_name=write_csv("rows.csv", rows), output_dir="run", **flags)
    answers = [row["completion"][0]["content"] for row in read_jsonl("run/training-sample.jsonl")]
    assert len(answers) == 40 and "(none)" not in answers


def test_a_blank_cell_beside_a_prediction_is_not_a_row_without_tags(tiny):
    rows = [row | {"prediction": "login"} | ({} if n % 4 else {"tags": []}) for n, row in enumerate(tickets(60))]
    flags = {"columns": "prompt=body,completion=tags", "max_steps": 1, "validation_fraction": 0}
    sprout("sft", model_name_or_path=tiny, dataset_name=write_csv("rows.csv", rows), output_dir="run", **flags)
    answers = answers_of("run")
    assert {answers[row["body"]] for row in rows[::4]} == {"login"}
