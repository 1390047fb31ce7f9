"""A grammar lets through every answer as it is trained, under real chat templates, and holds any model to its task."""

import json
from copy import deepcopy
from pathlib import Path

import jsonschema
import pytest
import torch
from families import save_family
from helpers import assistant, read_jsonl, sprout, user, write_jsonl
from templates import tokenizer_for

from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.inspection import turn_end_tokens
from sprout_hf.tasks.definition.grammar import Grammar
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.definition.templates import add_tools
from sprout_hf.tokenization.sequences import RowTokenizer

FIELDS = {"size": {"enum": ["s", "m"]}, "hot": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}} for name in "ab"]
CALL = {"type": "function", "function": {"name": "b", "arguments": {"size": "m", "hot": True}}}
LABELS = Task("labels", ["café", 'say "no"'], constrained=True)
CALLS = Task("tool_calls", constrained=True)
TEMPLATES = """cohere deepseekv3_v2 deepseekv4_1_flash gemma4 gemma4_v5 glm4_7 glm5_3 gptoss laguna_v2 lfm2_2_5_v2
    lfm2_v2 llama3_2 mistral_medium_3_5 muse_glimmer_v2 nemotron_3_nano olmo3_instruct_v3 phi3_5 qwen2_5 qwen3 qwen3_8
    qwen3_instruct_2507 smollm2""".split()  # noqa: SIM905


def is_allowed(task, name, answer, **row):
    """Whether no token of the answer, as training tokenizes it, is masked. None if there is no grammar."""
    add_tools(tokenizer := deepcopy(tokenizer_for(name)))
    (tokens,) = RowTokenizer(tokenizer, 9999).row({"prompt": [user("Hi")], "completion": [answer], **row})
    grammar = Grammar(task, tokenizer, len(tokenizer), turn_end_tokens(tokenizer))
    if not (constraint := grammar.constraint(row, Sampling())):
        return None
    ids = tokens.ids[tokens.weights != 0].tolist()
    for place, token in enumerate(ids):
        constraint(ids[:place], scores := torch.zeros(len(tokenizer)))
        if scores[token] < 0:
            return False
    return True


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_trained_tokens_are_allowed_and_others_are_not(name):
    assert is_allowed(LABELS, name, assistant("café")) and not is_allowed(LABELS, name, assistant("caf"))
    assert is_allowed(Task().with_schema(SCHEMA), name, assistant('{"size": "s", "hot": false}'))
    assert is_allowed(CALLS, name, assistant("") | {"tool_calls": [CALL]}, tools=TOOLS) in (True, None)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "phi3"])
def test_calls_keep_to_the_tools(name):
    unknown = CALL | {"function": CALL["function"] | {"name": "c"}}
    assert is_allowed(CALLS, name, assistant("") | {"tool_calls": [CALL, CALL]}, tools=TOOLS)
    assert not is_allowed(CALLS, name, assistant("Hello"), tools=TOOLS)
    talks = Task("tool_calls", constrained=True, has_preamble=True)
    assert is_allowed(talks, name, assistant("Hello"), tools=TOOLS)
    assert is_allowed(talks, name, assistant("Wait.") | {"tool_calls": [CALL]}, tools=TOOLS)
    assert is_allowed(talks, name, assistant("Wait.") | {"tool_calls": [unknown]}, tools=TOOLS) is False


def test_after_reasoning_the_answer_is_constrained():
    task = Task("labels", ["yes", "no"], constrained=True, has_preamble=True)
    assert is_allowed(task, "qwen3", assistant("<think>\nHm, maybe.\n</think>\n\nyes"))
    assert not is_allowed(task, "qwen3", assistant("<think>\nHm, maybe.\n</think>\n\nmaybe"))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}])
@pytest.mark.parametrize("family", ["sprout", "llama 3", "qwen3"])
def test_a_random_model_gives_valid_json_with_a_column_for_each_field(tiny, family, sampling):
    model = tiny if family == "sprout" else save_family(family)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    data = write_jsonl("in.jsonl", [{"prompt": f"Order {n}"} for n in range(8)])
    sprout("predict", model, data, schema="schema.json", out="out.jsonl", **sampling)
    for row in read_jsonl("out.jsonl"):
        jsonschema.validate(answer := json.loads(row["prediction"]), SCHEMA)
        assert answer == {key: row[f"prediction.{key}"] for key in FIELDS} and row["probability"] < 1e-6
    sprout("predict", model, data, schema="schema.json", out="cut.jsonl", max_new_tokens=3)
    assert all(row["prediction_cut_off"] and row["prediction.size"] is None for row in read_jsonl("cut.jsonl"))
