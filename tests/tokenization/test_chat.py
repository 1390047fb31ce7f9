"""The renderer under real chat templates. What inference would use comes from Transformers' own call."""

import copy
import random
import re
from datetime import datetime

import pytest
from helpers import assistant, user
from templates import NAMES, tokenizer_for, trained_spans

from sprout_hf.tokenization.rows import UnusableRecord
from sprout_hf.tokenization.sequences import RowTokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = [SYSTEM, user("One?"), assistant("First."), user("Two?"), assistant("Second.")]
NO_SYSTEM_MESSAGE = {"gemma": "System role not supported", "mistral_v3": "roles must alternate"}
# All that a template may put before an answer, such as an empty thought or a channel's name.
DRESS = r"(?:\s|</?think>|<\|channel\|>final<\|message\|>|<\|content_text\|>|to=user<\|message\|>)*"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"x": 41}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
WITH_TOOLS = [user("Q"), assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "42"}, assistant("Done.")]


def encode(name, messages, answers=1, every_turn=True, **columns):
    tokenizer, notes = tokenizer_for(name), []
    row = {"prompt": messages[:-answers], "completion": messages[-answers:], **columns}
    sequences = RowTokenizer(tokenizer, 10**5, every_turn).row(row, notes)
    return [span for own in sequences for span in trained_spans(tokenizer, own)], " ".join(map(str, notes))


def inference_prompt(name, messages, **options):
    if name.startswith(("idefics", "smolvlm", "llava")):  # their processors pass parts
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    return tokenizer_for(name).apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def assert_trains_the_answers_alone(name, messages):
    wanted = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    stop = re.escape(RowTokenizer(tokenizer_for(name), 9).chat.stop_tokens[0])
    for index, (before, span) in zip(wanted, encode(name, messages)[0], strict=True):
        assert before == inference_prompt(name, messages[:index])
        ending = rf"(\n|<\|END_RESPONSE\|>|<\|end_message\|>)?{stop}"
        assert re.fullmatch(DRESS + re.escape(messages[index]["content"]) + ending, span), (name, span)


@pytest.mark.parametrize("name", NAMES)
def test_two_turns_with_a_system_message_are_trained_or_refused_by_name(name):
    if name in NO_SYSTEM_MESSAGE:
        with pytest.raises(UnusableRecord, match=f"template of {name} refuses it.*{NO_SYSTEM_MESSAGE[name]}"):
            encode(name, TWO_TURNS)
    else:
        assert_trains_the_answers_alone(name, TWO_TURNS)
        assert "removes" not in encode(name, TWO_TURNS)[1]


def test_the_trained_spans_of_generated_conversations_are_their_answers_and_nothing_else():
    rng = random.Random(0)
    pieces = ["fox", " ", "\n", "    ", "é", "小", '"', "{x}", "<b>", "\\", "Assistant:", "\t", "7"]

    def text():
        return "".join([*rng.choices(pieces, k=rng.randint(0, 3)), "a", *rng.choices(pieces, k=rng.randint(0, 3))])

    for name in NAMES * 4:
        messages = [SYSTEM] * (name not in NO_SYSTEM_MESSAGE and rng.random() < 0.5)
        for _ in range(rng.randint(0, 3)):
            messages += [user(text()), assistant(text()) | rng.choice([{}, {}, {"weight": 0}])]
        assert_trains_the_answers_alone(name, [*messages, user(text()), assistant(text())])


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("qwen2_5_base", "<|im_end|>"),
        ("llama3_1_v2", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("phi4_mini", "<|end|>"),
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<turn|>"),
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("glm4moe", "<|user|>"),
        ("gptoss", "<|return|>"),
        ("mistral", "</s>"),
    ],
)
def test_the_stop_token_is_the_familys_own(name, stop):
    assert all(span.endswith(stop) for _, span in encode(name, TWO_TURNS)[0])


def test_a_conversation_is_one_example_unless_the_template_rewrites_it():
    row = {"prompt": TWO_TURNS[:-1], "completion": TWO_TURNS[-1:]}
    assert [len(RowTokenizer(tokenizer_for(name), 999, True).row(row)) for name in ("qwen2_5", "qwen3")] == [1, 2]
    assert "separate examples" in encode("qwen3", TWO_TURNS)[1]


def test_marks_decide_which_turns_get_a_loss():
    def marked(weight):
        return [*TWO_TURNS[:2], TWO_TURNS[2] | {"weight": weight}, *TWO_TURNS[3:]]

    assert [len(encode("qwen2_5", own, every_turn=False)[0]) for own in (TWO_TURNS, marked(1))] == [1, 2]
    tokenizer = tokenizer_for("qwen2_5")
    (whole,) = RowTokenizer(tokenizer, 999, whole_rows=True).row(
        {"prompt": marked(0)[:-1], "completion": TWO_TURNS[-1:]}
    )
    assert tokenizer.decode(whole.ids[whole.weights == 0]) == "<|im_start|>First.<|im_end|>"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "answer", [assistant("Yes.") | {"thinking": "Hm."}, assistant("<think>\nHm.\n</think>\n\nYes.")]
)
def test_reasoning_is_trained_once_or_reported(name, answer):
    ((before, span),), notes = encode(name, [user("Q"), answer])
    assert "Yes." in span and span.count("Hm.") + ("Hm." in notes) == 1
    if before.rstrip().endswith("<think>"):
        assert re.fullmatch(r"\s*Hm\.\s*</think>\s*Yes\..*", span)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_instruct_2507", "llama3_1", "gptoss", "glm5_1", "deepseekv3_v5"])
def test_tool_calls_are_trained_and_their_results_are_not(name):
    ((asked, call), (answered, answer)), _ = encode(name, WITH_TOOLS, answers=3, every_turn=False, tools=TOOLS)
    assert asked == inference_prompt(name, WITH_TOOLS[:1], tools=TOOLS)
    assert "add" in call and "41" in call and "42" in answered[len(asked) :] and "42" not in call + answer
    assert call.endswith(tuple(RowTokenizer(tokenizer_for(name), 9).chat.stop_tokens))


def test_template_options_reach_the_template_or_are_reported():
    plain, options = [user("Q"), assistant("A")], {"enable_thinking": False}
    ((before, span),), notes = encode("qwen3", plain, chat_template_kwargs=options)
    assert (before, span, notes) == (inference_prompt("qwen3", plain[:1], **options), "A<|im_end|>", "")
    citing, notes = copy.deepcopy(tokenizer_for("smollm2")), []
    citing.chat_template = "{{ (documents or [])|map(attribute='text')|join }}" + citing.chat_template
    (tokens,) = RowTokenizer(citing, 999).row(
        {"prompt": plain[:1], "completion": plain[1:], "documents": [{"text": "Ferns."}]}, notes
    )
    assert citing.decode(tokens.ids).startswith("Ferns.") and not notes
    _, notes = encode("smollm2", plain, chat_template_kwargs=options, tools=TOOLS, documents=[{"text": "d"}])
    assert all(f"no use for {name}" in notes for name in ("tools", "documents", "'enable_thinking'"))
    with pytest.raises(UnusableRecord, match="leaves out tool calls"):
        encode("smollm2", WITH_TOOLS, answers=3)
    with pytest.raises(UnusableRecord, match="cannot set chat_template"):
        encode("smollm2", plain, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "04 May 2031"), ("gptoss", "2031-05-04")])
def test_a_template_prints_the_date_that_it_is_given(name, date):
    assert date in RowTokenizer(tokenizer_for(name), 999, date=datetime(2031, 5, 4)).chat.prompt([user("Q")], {})
