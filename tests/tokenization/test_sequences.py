import copy

import pytest
from helpers import assistant, user
from templates import tokenizer_for

from sprout_hf import SproutError, story_instruction
from sprout_hf.stories.weights import Emphasis
from sprout_hf.tokenization.sequences import RowTokenizer


def trained(tokenizer, tokens, weight=None):
    return tokenizer.decode(tokens.ids[tokens.weights != 0 if weight is None else tokens.weights == weight])


def test_the_instruction():
    instruction = story_instruction(features="Twist", sentence=" It\n ran. ", words=["a", "b"], summary="S")
    assert instruction == "Write a short story.\nSummary: S\nWords: a, b\nRandom sentence: It ran.\nFeatures: Twist"
    assert story_instruction() == "Write a short story."


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
@pytest.mark.parametrize("prompt", ["a ", "a\n", 'say "', "the gard"])
@pytest.mark.parametrize("answer", ["en", "\n\nen", '"en'])
def test_the_inference_prompt_is_a_prefix_of_every_training_sequence(tokenizer, template, prompt, answer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.pad_token = tokenizer.eos_token
    row_tokenizer, start = (
        RowTokenizer(tokenizer, 99),
        tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True),
    )
    row = {"prompt": [user(prompt)], "chosen": [assistant(answer)], "rejected": [assistant(answer)]}
    for tokens in (*row_tokenizer.row(row), *row_tokenizer.row(row | {"completion": row["chosen"]})):
        assert tokens.ids[tokens.weights == 0].tolist() == start["input_ids"] == row_tokenizer.prompt([user(prompt)])
        assert trained(tokenizer, tokens) == f"{answer}<|end|>"


def test_earlier_answers_are_trained_on_request(tokenizer):
    row = {"prompt": [user("a"), assistant("one"), user("b")], "completion": [assistant("two")]}
    assert trained(tokenizer, *RowTokenizer(tokenizer, 99).row(row)) == "two<|end|>"
    assert trained(tokenizer, *RowTokenizer(tokenizer, 99, every_turn=True).row(row)) == "one<|end|>two<|end|>"


def test_emphasis_falls_on_the_requested_tokens(tokenizer):
    instruction = story_instruction(words="garden, zebra", sentence="I learned that it is good.")
    row = {
        "prompt": [user(instruction)],
        "completion": [assistant("Café garden zebra garden. I learned that it is good.")],
    }
    (tokens,) = RowTokenizer(tokenizer, 199, weigher=Emphasis(8, 0.5, 3, 2)).row(row)
    assert [trained(tokenizer, tokens, weight) for weight in (8, 0.5, 3, 2)] == [
        " garden zebra",
        " garden",
        " I learned that it",
        " is good.",
    ]


def test_a_prompt_with_a_control_token_is_refused(tokenizer):
    with pytest.raises(SproutError, match=r"control token <\|end\|>"):
        RowTokenizer(tokenizer, 99).prompt([user("a<|end|>")])


@pytest.mark.parametrize("word", ["über", "café", "小猫"])
def test_emphasis_covers_every_byte_of_a_word(tokenizer, word):
    row = {"prompt": [user(story_instruction(words=word))], "completion": [assistant(f"Él saw {word} €.")]}
    (tokens,) = RowTokenizer(tokenizer, 199, weigher=Emphasis(8)).row(row)
    assert trained(tokenizer, tokens, 8) == f" {word}"


def test_a_tokenizer_that_adds_bos_gets_it_once_in_each_text():
    tokenizer = copy.deepcopy(tokenizer_for("llama3"))
    tokenizer.add_bos_token = True
    row_tokenizer = RowTokenizer(tokenizer, 99)
    (row,), (window,) = row_tokenizer.row({"text": "ab"}), row_tokenizer.windows(map(row_tokenizer.text, ["ab", "c"]))
    assert (
        row.ids.tolist() == [*tokenizer.encode("ab"), tokenizer.eos_token_id] and row.ids[0] == tokenizer.bos_token_id
    )
    assert (tokenizer.decode(window.ids), trained(tokenizer, window)) == ("<s>ab</s><s>c</s>", "ab</s>c</s>")
    assert row_tokenizer.plain_prompt("ab") == tokenizer.encode("ab")
    assert row_tokenizer.prompt([user("q")]).count(tokenizer.bos_token_id) == 1
