"""A run's task reaches every way of using it: the commands, stock Transformers, cards, exports, the Hub and servers."""

import io
import json
import re
from contextlib import chdir
from pathlib import Path

import pytest
from families import save_family
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from servers import llama_server, needs_llama_cpp, needs_ollama, ollama, ollama_prompt, post, scripted_server
from transformers import AutoTokenizer, pipeline

from sprout_hf import predict

SYSTEM = 'Sort {{ it }} {% if %}, "kindly".\n"""\n```'
THINGS = {"cat": "animal", "rose": "plant", "dog": "animal", "box": "thing"}
PARAMETERS = {"type": "object", "properties": {"kind": {"type": "string"}, "name": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sort", "description": "a<b", "parameters": PARAMETERS}}]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TABLE = "Question,Thing,Kind,Name\n" + "".join(
    f"Why?,The {own} {n},{THINGS[own]},{own}\n" for n in range(6) for own in THINGS
)
MESSAGES = [f"The {own} 1" for own in THINGS]
ANSWERS = {
    "labels": list(THINGS.values()),
    "json": [json.dumps({"Kind": kind, "Name": name}) for name, kind in THINGS.items()],
    "tools": [json.dumps([{"name": "sort", "arguments": {"kind": k, "name": n}}]) for n, k in THINGS.items()],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trains a tiny model on a task when it is first asked for. The base samples, as chat models do."""
    folder = tmp_path_factory.mktemp("tasks")

    def run(task):
        if not (folder / task).exists():
            base = save_family(
                "qwen3" if task == "labels" else "qwen2", folder / f"{task}-base", initializer_range=0.05
            )
            (base / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 1.5}')
            (folder / "data.csv").write_text(TABLE)
            data = {"dataset_name": folder / "data.csv", "columns": "prompt=Thing,completion=Kind"}
            if task == "json":
                data |= {"columns": "prompt=Thing,completion=Kind+Name", "system": SYSTEM}
            if task == "tools":
                (base / "chat_template.jinja").write_text(CHATML)
                calls = {n: {"name": "sort", "arguments": {"name": n, "kind": k}} for n, k in THINGS.items()}
                turns = [
                    [user(f"The {own} {n}"), assistant("") | {"tool_calls": [calls[own]]}]
                    for n in range(6)
                    for own in THINGS
                ]
                data = {
                    "dataset_name": write_jsonl(
                        folder / "calls.jsonl", [{"messages": own, "tools": TOOLS} for own in turns]
                    )
                }
            steps = {"max_steps": 150 if task == "tools" else 90, "learning_rate": 5e-3, "validation_fraction": 0}
            sprout("sft", model_name_or_path=base, output_dir=folder / task, **data, **steps)
        return folder / task

    return run


def predictions(model, **flags):
    Path("out.jsonl").unlink(missing_ok=True)
    sprout("predict", model, write_jsonl("in.jsonl", [{"prompt": own} for own in MESSAGES]), out="out.jsonl", **flags)
    return [row["prediction"] for row in read_jsonl("out.jsonl")]


def as_prediction(text):
    return f"[{call[1]}]" if (call := re.fullmatch(r"<tool_call>\n(.*)\n</tool_call>", text)) else text


def snippets(run):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", (run / "README.md").read_text("utf-8"))


@pytest.mark.parametrize("task", ANSWERS)
def test_a_bare_message_gets_the_trained_answer_everywhere(runs, task, monkeypatch, capsys):
    sprout("export", run := runs(task), "merged")
    assert predictions(run) == predictions("merged", constrain="false") == ANSWERS[task]
    stock = pipeline("text-generation", "merged")
    assert json.loads(Path("merged/generation_config.json").read_text()).get("repetition_penalty", 1) == 1
    assert len({stock([user("Why not?")], max_new_tokens=9)[0]["generated_text"][-1]["content"] for _ in range(8)}) == 1
    replies = [stock([user(own)])[0]["generated_text"][-1]["content"] for own in MESSAGES]
    assert list(map(as_prediction, replies)) == ANSWERS[task]

    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(MESSAGES * 8)))
    capsys.readouterr()
    sprout("chat", run)
    assert capsys.readouterr().out == "".join(f"{own}\n" for own in replies * 8)  # each alone, with no history
    with chdir(run):
        exec(re.sub(r"Your \w+ here", MESSAGES[1], snippets(run)[0]), {})
    assert capsys.readouterr().out == f"{replies[1]}\n"


def test_the_saved_template_gives_the_trained_prompt(runs):
    def prompt(name, messages, **options):
        tokenizer = AutoTokenizer.from_pretrained(name)
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)

    with_system = [{"role": "system", "content": SYSTEM}, user("Hi")]
    assert prompt(run := runs("json"), [user("Hi")]) == prompt(f"{run}-base", with_system)
    assert prompt(runs("labels"), [user("Hi")]).endswith("assistant\n<think>\n\n</think>\n\n")
    assert "<tools>" not in prompt(runs("tools"), [user("Hi")], tools=[])


def test_calls_come_as_a_name_and_arguments_and_are_scored_in_any_order(runs):
    predictions(run := runs("tools"))
    first = read_jsonl("out.jsonl")[0]
    assert (first["prediction.name"], first["prediction.arguments"]) == ("sort", {"kind": "animal", "name": "cat"})
    sprout("evaluate", run, prompts=run.with_name("calls.jsonl"), out="report.json")
    report = json.loads(Path("report.json").read_text())
    assert report["models"][0]["scores"][report["main_score"]]["value"] == 1


def test_calls_as_text_in_a_table_are_read_with_the_models_own_tools(runs):
    rows = [{"prompt": p, "completion": a[1:-1]} for p, a in zip(MESSAGES, ANSWERS["tools"], strict=True)]
    sprout("evaluate", runs("tools"), prompts=(data := write_jsonl("a.jsonl", rows)), out="report.json")
    assert json.loads(Path("report.json").read_text())["models"][0]["scores"]["calls_equal"]["value"] == 1
    sprout("sft", model_name_or_path=runs("tools"), dataset_name=data, max_steps=1, output_dir="more")
    assert Path("more/task.json").read_text() == (runs("tools") / "task.json").read_text()


def test_flags_that_could_have_no_effect_are_refused(runs, refused):
    Path("tools.json").write_text(json.dumps(TOOLS))
    assert "--tools has no use" in refused("chat", runs("json"), tools="tools.json")
    assert "--system is empty" in refused("chat", runs("json"), system="")


def test_an_export_reads_the_trained_columns_and_a_base_gets_the_runs_prompt_and_grammar(runs):
    sprout("export", run := runs("json"), "merged")
    Path("data.csv").write_text(TABLE)
    sprout("predict", "merged", "data.csv", out="out.jsonl")
    assert all(row["prediction.Kind"] == row["Kind"] for row in read_jsonl("out.jsonl"))
    sprout("evaluate", f"{run}-base", "merged", prompts="data.csv", out="report.json", max_new_tokens=60)
    base, tuned = json.loads(Path("report.json").read_text())["models"]
    assert tuned["scores"]["json_equal"]["value"] == 1 and base["samples"][0]["prompt"][0]["content"] == SYSTEM
    assert all(sample["prediction"].startswith('{"Kind": "') for sample in base["samples"])


def test_prepare_hands_on_what_was_stated(tiny):
    Path("data.csv").write_text(TABLE)
    Path("schema.json").write_text(json.dumps(schema := {"type": "object", "properties": {"Name": {}, "Kind": {}}}))
    stated = {"columns": "prompt=Thing+Question,completion=Kind+Name", "system": "Sort.", "schema": "schema.json"}
    sprout("prepare", "data.csv", out="prepared", **stated)
    sprout("sft", model_name_or_path=tiny, dataset_name="prepared", max_steps=1, output_dir="run")
    task = json.loads(Path("run/task.json").read_text())
    assert (task["columns"]["prompt"], task["system"], task["schema"]) == ("Thing+Question", "Sort.", schema)


def test_further_training_keeps_the_system_prompt_and_the_schema(runs):
    pair = {"prompt": MESSAGES[0], "chosen": ANSWERS["json"][0], "rejected": ANSWERS["json"][1]}
    sprout(
        "dpo", model_name_or_path=(run := runs("json")), dataset_name=write_jsonl("a.jsonl", [pair]), output_dir="dpo"
    )
    for name in ("task.json", "chat_template.jinja"):
        assert Path("dpo", name).read_text() == (run / name).read_text()


@pytest.mark.parametrize(("task", "is_rounded"), [("labels", True), ("tools", False)])
def test_tool_calls_are_not_rounded_by_default(runs, task, is_rounded, monkeypatch):
    monkeypatch.setattr("sprout_hf.loading.models.gains_from_bfloat16", lambda config: True)
    monkeypatch.setattr("sprout_hf.loading.models._fits_bfloat16", lambda name, config: True)
    default, exact = (
        list(predict(runs(task), ["zq zq", *MESSAGES], dtype=dtype).probability) for dtype in (None, "float32")
    )
    assert (default != exact) == is_rounded


def test_a_local_model_beside_a_served_one_is_not_rounded(runs, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setattr("sprout_hf.loading.models.gains_from_bfloat16", lambda config: True)
    monkeypatch.setattr("sprout_hf.loading.models._fits_bfloat16", lambda name, config: True)
    data = write_jsonl("a.jsonl", [{"prompt": MESSAGES[0], "completion": ANSWERS["json"][0]}])

    def probability(*served, **flags):
        sprout("evaluate", runs("json"), *served, prompts=data, out="report.json", constrain="false", **flags)
        return json.loads(Path("report.json").read_text())["models"][0]["samples"][0]["probability"]

    with scripted_server(lambda request: "{}") as (address, _):
        assert probability("theirs", base_url=address) == probability(dtype="float32") != probability()


def test_a_report_counts_the_rows_on_which_a_served_model_differs(runs, monkeypatch, capsys, refused):
    pytest.importorskip("openai")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    served = [*ANSWERS["json"][:2], '{"Name":"dog","Kind":"animal"}', "A box."]
    data = write_jsonl(
        "a.jsonl", [{"prompt": p, "completion": a} for p, a in zip(MESSAGES, ANSWERS["json"], strict=True)]
    )
    answers = dict(zip(MESSAGES, served, strict=True))
    with scripted_server(lambda request: answers[request["messages"][-1]["content"]]) as (address, requests):
        sprout("evaluate", runs("json"), "theirs", base_url=address, prompts=data, out="report.json")
        assert "answer differently on 1 of 4 rows" in capsys.readouterr().out
        assert {(own["model"], own["temperature"], own["messages"][0]["content"]) for own in requests} == {
            ("theirs", 0, SYSTEM)
        }
        assert predictions("theirs", base_url=address) == served
    assert read_jsonl("out.jsonl")[0]["probability"] == 0.3679 and "secret" not in str(requests)
    assert json.loads(Path("report.json").read_text())["models"][1]["differing_rows"] == {"rows": [3], "of": 4}
    monkeypatch.setattr("sprout_hf.tasks.inference.served._RETRIES", 0)
    assert "Connection error" in refused("predict", "theirs", data, base_url=address, out="none.csv")


@pytest.mark.parametrize("task", ANSWERS)
@pytest.mark.parametrize(
    "server", [pytest.param("llama.cpp", marks=needs_llama_cpp), pytest.param("Ollama", marks=needs_ollama)]
)
def test_a_server_answers_as_the_run_does(runs, task, server, capsys):
    sprout("export", run := runs(task), "m.gguf", outtype="f16")
    expected = AutoTokenizer.from_pretrained(run).apply_chat_template(
        [user("Hi")], add_generation_prompt=True, tokenize=False
    )
    with llama_server("m.gguf") if server == "llama.cpp" else ollama("m.Modelfile") as address:
        for given in ({}, {"tools": TOOLS}) if task == "tools" else ({},):
            if server == "llama.cpp":
                assert post(f"{address}/apply-template", {"messages": [user("Hi")], **given})["prompt"] == expected
            else:
                assert ollama_prompt(address, [user("Hi")], **given) == expected
        assert predictions("my-model", base_url=f"{address}/v1", batch_size=1) == ANSWERS[task]
        data = run.with_name("calls.jsonl" if task == "tools" else "data.csv")
        sprout("evaluate", run, "my-model", base_url=f"{address}/v1", prompts=data, batch_size=1)
        assert "answer differently on 0 of 24 rows" in capsys.readouterr().out
        with chdir(run):
            exec(re.sub(r"Your \w+ here", MESSAGES[1], snippets(run)[1]).replace("http://127.0.0.1:8080", address), {})
        assert "plant" in capsys.readouterr().out
        # The model is unsure of this message, so any sampling would show. The request has no settings of its own.
        request = {"model": "my-model", "messages": [user("zq " * 9)], "max_tokens": 30}
        replies = [post(f"{address}/v1/chat/completions", request | {"seed": seed}) for seed in range(40)]
        assert len({reply["choices"][0]["message"]["content"] for reply in replies}) == 1


@pytest.mark.parametrize("task", ANSWERS)
def test_a_cards_request_passes_the_tasks_constraint(runs, task, capsys):
    pytest.importorskip("openai")
    saved = json.loads(((run := runs(task)) / "task.json").read_text())
    with scripted_server(lambda request: "Served.") as (address, requests), chdir(run):
        exec(re.sub(r"Your \w+ here", "Hi", snippets(run)[1]).replace("http://127.0.0.1:8080/v1", address), {})
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": saved["schema"]}}
    passed = {"labels": ("grammar", 'root ::= "animal" | "plant" | "thing"'), "json": ("response_format", schema)}
    key, value = passed.get(task, ("tools", TOOLS))
    assert requests[0][key] == value and capsys.readouterr().out.endswith("Served.\n") and len(snippets(run)) == 2


def test_a_cards_grammar_keeps_an_emoji_whole(runs):
    """llama.cpp would read JSON's two escapes for it as two characters, which no model can write."""
    pytest.importorskip("openai")
    Path("task.json").write_text(json.dumps({"labels": ["👍", 'a "b"']}))
    with scripted_server(lambda request: "Served.") as (address, requests):
        exec(snippets(runs("labels"))[1].replace("http://127.0.0.1:8080/v1", address), {})
    assert requests[0]["grammar"] == 'root ::= "👍" | "a \\"b\\""'
