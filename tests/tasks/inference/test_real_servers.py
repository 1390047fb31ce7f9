"""The teacher with llama.cpp and Ollama themselves."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from families import save_family
from helpers import ROOT, assistant, read_jsonl, sprout, user, write_jsonl
from servers import free_port, llama_server, needs_llama_cpp, needs_ollama, ollama

pytest.importorskip("openai")
pytest.importorskip("gguf")

KINDS = {"cat": "animal", "rose": "plant"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS = [pytest.param("llama.cpp", marks=needs_llama_cpp), pytest.param("Ollama", marks=needs_ollama)]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """The GGUF of a tiny model that is sure of its answers, but opens its reasoning in any of four ways."""
    folder = tmp_path_factory.mktemp("thinker")
    base = save_family("qwen3", folder / "base", initializer_range=0.05, max_position_embeddings=16384)
    thoughts = ["Well, I know this.", "So it is plain.", "Hm, let me see.", "Now for this one."]
    rows = [
        {"messages": [user(f"The {name} {number}"), assistant(f"<think>\n{thought}\n</think>\n\n{kind}")]}
        for number in range(2)
        for name, kind in KINDS.items()
        for thought in [*thoughts, ""]
    ]
    steps = {"max_steps": 200, "learning_rate": 5e-3, "validation_fraction": 0}
    data = write_jsonl(folder / "data.jsonl", rows)
    sprout("sft", model_name_or_path=base, dataset_name=data, output_dir=folder / "run", **steps)
    sprout("export", folder / "run", folder / "model.gguf", outtype="f16")
    return folder / "model.gguf"


def new(count):
    return write_jsonl("new.jsonl", [{"prompt": f"The {name} 1"} for name in KINDS] * (count // 2))


@needs_llama_cpp
def test_llama_cpps_probability_leaves_out_the_reasoning(thinker):
    with llama_server(thinker) as address:
        sprout("predict", "any", new(2), base_url=f"{address}/v1", out="out.jsonl")
    rows = read_jsonl("out.jsonl")
    assert [row["prediction"] for row in rows] == list(KINDS.values()) and all(row["probability"] > 0.9 for row in rows)


@needs_llama_cpp
def test_llama_cpp_can_be_told_not_to_think_when_that_takes_all_its_tokens(thinker, refused):
    with llama_server(thinker) as address:
        flags = {"base_url": f"{address}/v1", "max_new_tokens": 5, "out": "out.jsonl"}
        assert "--reasoning_effort" in refused("predict", "any", new(20), **flags)
        sprout("predict", "any", "new.jsonl", **flags, reasoning_effort="none")
    assert [row["prediction"] for row in read_jsonl("out.jsonl")] == list(KINDS.values()) * 10


@needs_ollama
def test_ollamas_cut_stops_the_job_until_its_context_is_larger(thinker, refused):
    rows = [{"prompt": f"The {name} {n}" + " so" * 10, "completion": KINDS[name]} for n in range(50) for name in KINDS]
    port, modelfile = free_port(), thinker.with_suffix(".Modelfile")
    flags = {"base_url": f"http://127.0.0.1:{port}/v1", "examples": write_jsonl("own.jsonl", rows), "out": "out.jsonl"}
    with ollama(modelfile, port=port, OLLAMA_CONTEXT_LENGTH="2048"):
        assert "OLLAMA_CONTEXT_LENGTH" in refused("predict", "my-model", new(2), **flags)
    with ollama(modelfile, port=port, OLLAMA_CONTEXT_LENGTH="8192"):
        sprout("predict", "my-model", "new.jsonl", **flags)
    assert [row["prediction"] in KINDS.values() for row in read_jsonl("out.jsonl")] == [True, True]


@pytest.mark.skipif(not os.environ.get("SPROUT_TEST_HUB"), reason="set SPROUT_TEST_HUB")
@pytest.mark.parametrize("server", SERVERS)
def test_the_guides_two_commands_work_with_a_real_teacher(server, tiny):
    table = pd.read_csv(ROOT / "examples/guest-messages.csv")
    labelled = table.groupby("Team").head(6)
    labelled.to_csv("labelled.csv", index=False)
    table.drop(labelled.index).drop(columns="Team").head(8).to_csv("unlabelled.csv", index=False)
    columns = "prompt=Message,completion=Team"
    sprout("export", SMOL, "smol.gguf", outtype="q8_0")
    with llama_server("smol.gguf", "--threads", 1) if server == "llama.cpp" else ollama("smol.Modelfile") as address:
        flags = {"system": "Name the team.", "examples": "labelled.csv", "columns": columns, "out": "taught.csv"}
        sprout("predict", "my-model", "unlabelled.csv", base_url=f"{address}/v1", **flags)
    taught = pd.read_csv("taught.csv")
    assert taught.prediction.isin(table.Team).all() and taught.probability.between(0, 1, inclusive="right").all()
    files = ["labelled.csv", "taught.csv"]
    sprout("sft", model_name_or_path=tiny, dataset_name=files, columns=columns, max_steps=1, output_dir="run")
    trained = json.loads(Path("run/run.json").read_text())["data"]["train"]["kept"]
    assert trained + len(read_jsonl("run/validation.jsonl")) == len(labelled) + 8
