import io

import pytest
from helpers import assistant, greedy_answer, sprout, user
from transformers import AutoModelForCausalLM


def chat(monkeypatch, capsys, model, lines, **flags):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    capsys.readouterr()
    sprout("chat", model, temperature=0, **flags)
    return capsys.readouterr()


def test_each_answer_follows_the_conversation_so_far(tuned, tokenizer, monkeypatch, capsys):
    lines = ["Hello", "Stop <|end|>", "", "More?", "/new", "More?", "/exit", "Unread"]
    with pytest.raises(SystemExit, match="2"):
        chat(monkeypatch, capsys, tuned, lines, system="Be kind.", max_new_tokens=20)
    output = capsys.readouterr()
    model, system = AutoModelForCausalLM.from_pretrained(tuned), {"role": "system", "content": "Be kind."}
    first = greedy_answer(model, tokenizer, [system, user("Hello")])
    later = ([system, user("Hello"), assistant(first), user("More?")], [system, user("More?")])
    answers = [first, *(greedy_answer(model, tokenizer, own) for own in later)]
    assert output.out == "".join(f"{own}\n" for own in answers)
    refusal, last = (line for line in output.err.splitlines() if "cut off" not in line)
    assert "<|end|>" in refusal and "1 of the messages" in last


def test_a_full_context_forgets_the_oldest_turns(tiny, monkeypatch, capsys):
    output = chat(monkeypatch, capsys, tiny, ["the garden " * 30] * 5, max_new_tokens=2)
    assert output.err.count("cut off") == 5 and "the context is full" in output.err
