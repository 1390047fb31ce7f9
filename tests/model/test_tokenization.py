import pytest
from helpers import assistant, read_jsonl, sprout, user
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoTokenizer

from sprout_hf import SproutTokenizer
from sprout_hf.tokenization.sequences import RowTokenizer

awkward = st.lists(st.sampled_from([" ", "  ", "\n", "\r\n", "'s", "<|end|>", "the", "12", '"', "\xa0"]) | st.text())


def test_the_originals_ids(outside):
    sprout("convert", outside / "fixtures/tokenizer/tokenizer.model", "tok")
    tokenizer = AutoTokenizer.from_pretrained("tok")
    assert isinstance(tokenizer, SproutTokenizer)
    for case in read_jsonl(outside / "fixtures/tokenizer/expected.jsonl"):
        assert tokenizer(case["text"]).input_ids == case["ids"] == RowTokenizer(tokenizer, 513).text(case["text"])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(awkward.map("".join))
def test_round_trip_and_the_word_cache(tokenizer, text):
    ids = tokenizer.encode(text, verbose=False)
    assert tokenizer.decode(ids) == text
    assert RowTokenizer(tokenizer, 257).text(text) == ids


def test_a_trained_tokenizer_follows_the_scheme(tokenizer):
    assert tokenizer.encode("\x00\x7f🐱") == [0, 127, *"🐱".encode()]
    assert tokenizer.encode("<|endoftext|><|user|><|assistant|><|end|>") == [796, 797, 798, 799]
    assert len(tokenizer.encode(" garden")) == 1 and tokenizer.bos_token is None


def test_the_template_gives_the_originals_format(tokenizer):
    def render(*messages, **options):
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)

    assert render(user("a\nb"), assistant("c")) == "<|user|>\na\nb<|end|>\n<|assistant|>\nc<|end|>"
    assert render(user("a"), add_generation_prompt=True) == "<|user|>\na<|end|>\n<|assistant|>\n"
    assert render({"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("d")) == (
        "<|user|>\ns\n\na<|end|>\n<|assistant|>\nb<|end|>\n<|user|>\nc<|end|>\n<|assistant|>\nd<|end|>"
    )
    for bad in (user("x<|end|>"), {"role": "tool", "content": "x"}, user([{"type": "image"}])):
        with pytest.raises(TemplateError):
            render(bad)


def test_the_template_marks_every_answer_and_its_end(tokenizer):
    turns = [user("a"), assistant("one day"), user("c"), assistant("the end")]
    encoded = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True)
    marked = [token for token, mark in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if mark]
    assert tokenizer.decode(marked) == "one day<|end|>the end<|end|>"
