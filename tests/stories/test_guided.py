import json
import re
from pathlib import Path

import pytest
import torch
from helpers import STORIES, sprout, user
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from sprout_hf import RequiredWordsLogitsProcessor, SproutError, nano_path
from sprout_hf.assets import SAMPLE_PROMPTS

WORDS = [["lantern", "whisper", "ice cream"], ["volcano", "meet", "Paris"]]
SENTENCES = ["The door was open.", '"Is it a café?" asked Zoe.']


def uses(word, text):
    return len(re.findall(rf"\b{word}\b", text, re.IGNORECASE))


def answers(model, tokenizer, prompts, guide, **options):
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    output = model.generate(**inputs, logits_processor=[guide] if guide else [], **{"max_new_tokens": 200} | options)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def nano():
    tokenizer = AutoTokenizer.from_pretrained(nano_path())
    chats = [[user("Write a short story.")], [user("Write a short story.\nFeatures: Dialogue")]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return AutoModelForCausalLM.from_pretrained(nano_path()), tokenizer, prompts


@pytest.fixture(scope="module")
def gpt2():
    """Random weights, and a tokenizer of bytes."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(STORIES, vocab_size=500, special_tokens=["<eos>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<eos>", pad_token="<eos>")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=512, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return GPT2LMHeadModel(config).eval(), tokenizer, ["Once", "There was a"]


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"do_sample": False}, {"do_sample": False, "num_beams": 2}],
    ids=["sampled", "greedy", "beams"],
)
def test_each_prompt_of_a_batch_gets_its_own_words_and_sentence(nano, options):
    guide = RequiredWordsLogitsProcessor(nano[1], WORDS, SENTENCES)
    written = answers(*nano, guide, **options)
    for row, text in enumerate(written):
        own = row * 2 // len(written)
        assert all(uses(word, text) for word in WORDS[own]) and SENTENCES[own] in text, text
        assert not uses(WORDS[1 - own][0], text)


def test_any_model_and_tokenizer_also_in_a_script_without_spaces(gpt2):
    guide = RequiredWordsLogitsProcessor(gpt2[1], ["lantern", "ice cream", "naïve", "東京"], "It rained.", within=60)
    for text in answers(*gpt2, guide, do_sample=True):
        assert all(uses(word, text) for word in ("lantern", "ice cream", "naïve")), text
        assert "東京" in text and "It rained." in text, text


def test_a_processor_can_be_used_again_and_changes_nothing_without_words(nano):
    guide, short = RequiredWordsLogitsProcessor(nano[1], ["lantern"], within=20), {"max_new_tokens": 40}
    first = answers(*nano, guide, **short)
    assert all(uses("lantern", text) for text in first) and answers(*nano, guide, **short) == first
    model, tokenizer, prompts = nano
    assert uses("lantern", answers(model, tokenizer, [f"{prompts[0]}A lantern"], guide, **short)[0])
    assert answers(*nano, RequiredWordsLogitsProcessor(tokenizer), **short) == answers(*nano, None, **short)


def test_the_scores_before_at_and_after_a_word(nano):
    tokenizer = nano[1]
    guide, prompt = RequiredWordsLogitsProcessor(tokenizer, ["cat"], repeat_penalty=2.0), tokenizer.encode("Go:\n")
    tokens = tokenizer.encode("One day, the little girl and her mom saw a cat and a cat.")
    cat, stop, plural = tokens[-2], tokenizer.eos_token_id, tokenizer.encode("cats")[-1]
    at, flat = tokens.index(cat), torch.zeros(1, 4096)
    likely = flat.index_fill(1, torch.tensor(cat), 8)
    scores, where_unlikely = (
        [(guide(torch.tensor([prompt + tokens[:count]]), given) - given)[0] for count in range(len(tokens) + 1)]
        for given in (likely, flat)
    )
    assert scores[0][cat] == where_unlikely[at][cat] == 0 < scores[at - 1][cat] < scores[at][cat] and not flat.any()
    assert scores[at][stop] == scores[at + 1][plural] == -torch.inf
    assert scores[at + 2][stop] == scores[at + 2][plural] == 0
    assert scores[at + 3][cat] == -2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"words": "cat"}, "a list of strings"),
        ({"words": WORDS, "sentence": ["a", "b", "c"]}, "words for 2 prompts, and sentences for 3"),
        ({"words": [["a"], ["b"], ["c"]]}, "the batch has 2 rows"),
        ({"words": ["<|end|>"]}, "cannot write"),
        ({"within": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_done_is_refused(nano, arguments, cause):
    with pytest.raises(SproutError, match=re.escape(cause)):
        answers(*nano, RequiredWordsLogitsProcessor(nano[1], **arguments))


def test_generate_prints_only_the_story(capsys, refused):
    sprout(
        "generate", guide=True, prompt="Write a short story.", words="lantern,volcano", sentence=SENTENCES[0], seed=0
    )
    story = capsys.readouterr().out
    assert uses("lantern", story) and uses("volcano", story) and SENTENCES[0] in story
    sprout("generate", words="cat", max_new_tokens=3, seed=0)
    shown = capsys.readouterr()
    assert "cut off" in shown.err and "cut off" not in shown.out
    assert "--words" in refused("generate", guide=True)


def test_evaluate_and_pairs_say_that_they_were_guided(capsys, refused):
    Path("rare.jsonl").write_text(json.dumps({"prompt": "Write a short story.\nWords: volcano, trombone, igloo"}))
    found = {}
    for name, flags in {"unaided": {}, "guided": {"guide": True}}.items():
        sprout("evaluate", prompts="rare.jsonl", out=f"{name}.json", **flags)
        assert re.search(rf"^{name} ", capsys.readouterr().out, re.MULTILINE)
        found[name] = json.loads(Path(f"{name}.json").read_text())["models"][0]["scores"]["all_words"]["value"]
    assert found == {"unaided": 0, "guided": 1}

    sprout("pairs", prompts=SAMPLE_PROMPTS, num_prompts=4, guide=True, out="pairs")
    assert json.loads(Path("pairs/stats.json").read_text())["settings"]["guide"]
    Path("plain.jsonl").write_text(json.dumps({"prompt": "Write a short story."}))
    assert "Words:" in refused("pairs", prompts="plain.jsonl", guide=True, reward="story", out="none")
