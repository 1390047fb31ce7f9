"""A model with answer tokens is an ordinary model: in stock Transformers, in servers, and in later runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from families import FAMILIES, save_family
from helpers import (
    AWKWARD,
    ROOT,
    argv,
    assistant,
    losses,
    on_two_ranks,
    read_jsonl,
    same_weights,
    sprout,
    trainer_for,
    user,
    weights,
    write_jsonl,
)
from peft import LoraConfig, get_peft_model
from servers import llama_server, needs_llama_cpp, needs_ollama, ollama, post
from shop import ACTIONS, REQUESTS, TOOLS, request, shop_row, shop_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from sprout_hf import SproutError, evaluate, predict
from sprout_hf.engine.forward import target_logprobs
from sprout_hf.tasks.definition.learning import learn_task
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.training.fixed_pieces import Piece, fixed_pieces
from sprout_hf.tasks.training.vocabulary import add_answer_tokens
from sprout_hf.tokenization.chat import ChatFormat
from sprout_hf.tokenization.sequences import RowTokenizer, TokenSequence

KINDS = ["labels", "json", "tool_calls"]
ASKED = REQUESTS[::17]
MESSAGES = [request(*own) for own in ASKED]


def expected_text(kind, *asked):
    turn = shop_row(kind, *asked)["messages"][1]
    return turn["content"] or f"<tool_call>\n{json.dumps(turn['tool_calls'][0]['function'])}\n</tool_call>"


def answer_tokens(folder):
    return json.loads(Path(folder, "tokenizer_config.json").read_text()).get("answer_tokens", {})


def pieces_of(prompts_and_answers, **stated):
    rows = [{"prompt": [user(prompt)], "completion": [assistant(answer)]} for prompt, answer in prompts_and_answers]
    task = learn_task(lambda: iter(rows), Task(**stated), Task(), True)
    return {piece.text for piece in fixed_pieces(task, rows, ChatFormat(None))}


def test_keys_and_closed_values_are_pieces_and_copied_values_are_not():
    def row(n):
        entities = [{"text": f"Ann{n}, Bo", "type": "person"}, {"text": "place", "type": "place"}][: 1 + n % 2]
        return f"Ann{n}, Bo is at a place", json.dumps({"count": n, "entities": entities})

    assert pieces_of(map(row, range(40))) == {
        '{"count":',
        ', "entities"',
        ': [{"text": "',
        '}, {"text": "',
        '", ',
        '"type": "person"',
        '"type": "place"}]}',
    }


def test_a_null_is_part_of_its_key_in_the_trained_spacing():
    answers = [{"für": f"x{n}" if n % 2 else None, "ok": n % 3 == 0} for n in range(30)]
    rows = [(f"x{n}", json.dumps(own, ensure_ascii=False, separators=(",", ":"))) for n, own in enumerate(answers)]
    assert pieces_of(rows) == {'"für":"', '"für":null,', '",', '"ok":true}', '"ok":false}'}


def test_a_long_stated_list_that_training_does_not_cover_is_spelt_out():
    schema = {"type": "object", "properties": {"city": {"enum": [f"c{n}" for n in range(99)]}}}
    rows = [(f"To c{n}", json.dumps({"city": f"c{n}"})) for n in range(30)]
    assert pieces_of(rows, schema=schema) == {'{"city": "', '"}'}


LABELS = ["no", "nobody here", "Größe_zu_klein", "end", "the cat"]


def with_labels(family):
    tokenizer = AutoTokenizer.from_pretrained(folder := save_family(family))
    before = AutoTokenizer.from_pretrained(folder)
    new = add_answer_tokens(tokenizer, [Piece(label, label) for label in LABELS])
    tokenizer.save_pretrained("saved")
    shutil.copy(Path(folder, "config.json"), "saved")
    return before, AutoTokenizer.from_pretrained("saved"), new


@pytest.mark.parametrize("family", [name for name, own in FAMILIES.items() if own[2]])
def test_a_label_is_one_token_in_an_answer_and_prompts_keep_their_tokens(family):
    before, after, new = with_labels(family)
    assert min(new) == len(before) and len(after) == len(before) + len(new)
    assert after.get_added_vocab() == before.get_added_vocab()
    prompt = f"A note: nobody here, the cat, Größe_zu_klein {AWKWARD}"
    for label in ("nobody here", "Größe_zu_klein"):
        row = {"prompt": [user(prompt)], "completion": [assistant(label)]}
        (old,), (own,) = (RowTokenizer(tokenizer, 512).row(row) for tokenizer in (before, after))
        assert own.ids[own.weights == 0].tolist() == old.ids[old.weights == 0].tolist()
        assert after.decode(own.ids) == before.decode(old.ids)
        assert [after.decode(token) for token in own.ids if token in new] == [label]


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_fast_path_computes_trained_tokens_as_peft_does(is_tied):
    base = AutoModelForCausalLM.from_pretrained(save_family("llama 3", tie_word_embeddings=is_tied))
    indices = [7, 90, 41] if is_tied else {"embed_tokens": [7, 90, 41], "lm_head": [90, 8]}
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices))
    rows = [weight for name, weight in model.named_parameters() if "trainable_tokens_delta" in name]
    for weight in rows:
        weight.data.normal_()
    ids = torch.tensor([3, 7, 90, 5, 41, 8, 7, 90, 2])
    stock = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    (ours,) = target_logprobs(model, [TokenSequence.from_tokens(ids.numpy(), [1] * len(ids))])
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(own.sum(), rows) for own in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_pipeline_gives_the_trained_answers_in_few_tokens(shop, kind):
    stock = pipeline("text-generation", str(run := shop(kind)))
    expected = [expected_text(kind, *own) for own in ASKED]
    assert [stock([user(own)])[0]["generated_text"][-1]["content"] for own in MESSAGES] == expected
    assert (
        not (run / "adapter_config.json").exists() and "library_name: transformers" in (run / "README.md").read_text()
    )
    assert not any(name in token for token in answer_tokens(run) for name in ("Anna", "apple"))

    inputs = stock.tokenizer.apply_chat_template([user(MESSAGES[0])], add_generation_prompt=True, return_tensors="pt")
    written = stock.model.generate(**inputs, max_new_tokens=50)[0, inputs["input_ids"].shape[1] :].tolist()
    (trained,) = RowTokenizer(stock.tokenizer, 512).row(
        {"prompt": [user(MESSAGES[0])], "completion": shop_row(kind, *ASKED[0])["messages"][1:]}
    )
    assert written == trained.ids[trained.weights > 0].tolist()
    assert len(written) < len(stock.tokenizer.encode(expected[0])) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_grammar_lets_the_model_write_its_tokens(shop, kind):
    held, free = (predict(shop(kind), MESSAGES, constrain=constrain) for constrain in (True, False))
    assert list(held.prediction) == list(free.prediction)
    assert list(held.probability) == pytest.approx(list(free.probability), rel=1e-3) and held.probability.min() > 0.3


def test_choices_are_scored_by_their_tokens(shop):
    chosen = predict(shop("labels"), MESSAGES, choices=list(ACTIONS.values()))
    assert list(chosen.prediction) == [ACTIONS[verb] for verb, _, _ in ASKED]


def test_a_checkpoint_answers_like_the_merged_model_but_is_not_trained_further(shop, refused):
    checkpoint = shop("labels") / "checkpoint-80"
    assert list(predict(checkpoint, MESSAGES).probability) == list(predict(shop("labels"), MESSAGES).probability)
    data = shop("labels").with_suffix(".jsonl")
    assert "merge it" in refused("sft", model_name_or_path=checkpoint, dataset_name=data, use_peft=True)


def test_the_tokenizer_of_the_base_is_refused(shop, refused):
    run, base = shop("labels"), shop("labels").with_name("base")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(base)
    with pytest.raises(SproutError, match="use the tokenizer that its run saved"):
        predict(model, MESSAGES, tokenizer=tokenizer)
    model.save_pretrained("mixed")
    tokenizer.save_pretrained("mixed")
    assert "use the tokenizer that its run saved" in refused("export", "mixed", "m.gguf")


def test_the_loss_of_a_run_and_of_its_base_have_one_unit(shop):
    run, base = shop("labels"), shop("labels").with_name("base")
    report = evaluate([base, run], [shop_row("labels", *ASKED[0])]).report
    tokenizer = AutoTokenizer.from_pretrained(base)
    spelt = len(tokenizer.encode(ACTIONS["Send"])) + 1
    nats = -torch.tensor(predict(run, MESSAGES[:1]).probability[0]).log().item()
    assert report["models"][1]["scores"]["instruction_loss"] == pytest.approx(nats / spelt, abs=1e-4)


@pytest.mark.parametrize("use_peft", ["true", "false"])
def test_a_run_resumes_bit_for_bit(use_peft):
    flags = {"model_name_or_path": save_family("llama 3", max_position_embeddings=2048), "use_peft": use_peft}
    flags |= {"dataset_name": write_jsonl("calls.jsonl", shop_rows("tool_calls")), "validation_fraction": 0}
    flags |= {"per_device_train_batch_size": 42, "max_steps": 7}
    sprout("sft", output_dir="whole", **flags)
    for steps in (2, 1, 9):  # within an epoch, and at its end
        sprout("sft", output_dir="pieces", resume=True, stop_after=steps, **flags)
    settings = json.loads(Path("pieces/run.json").read_text())["settings"]
    assert settings["answer_tokens"] and settings["omit_tools"] and settings["swap_values"]
    assert settings["lr_scheduler_type"] == "linear"
    assert losses("whole") == losses("pieces") and same_weights("whole", "pieces")


@pytest.mark.long
def test_two_ranks_train_the_model_of_one_process():
    flags = {"model_name_or_path": save_family("llama 3", max_position_embeddings=2048), "use_peft": "true"}
    flags |= {"dataset_name": write_jsonl("calls.jsonl", shop_rows("tool_calls")), "validation_fraction": 0}
    flags |= {"optim": "sgd", "learning_rate": 0.05, "max_steps": 5, "use_cpu": True}  # Adam would magnify rounding
    sprout("sft", output_dir="one", per_device_train_batch_size=42, **flags)
    on_two_ranks(ROOT / "recipes/sft.py", *argv(output_dir="two", per_device_train_batch_size=21, **flags))
    assert answer_tokens("two") == answer_tokens("one") != {}
    assert losses("two") == [pytest.approx(line, abs=2e-3) for line in losses("one")]
    torch.testing.assert_close(weights("two"), weights("one"), atol=1e-4, rtol=0)


def test_new_tokens_take_the_steps_of_their_own_learning_rate():
    """Adam's first step moves each weight by the learning rate."""
    base = save_family("llama 3")
    data = write_jsonl("labels.jsonl", shop_rows("labels"))
    sprout("sft", model_name_or_path=base, dataset_name=data, max_steps=1, learning_rate=1e-4, output_dir="run")
    before, after = (AutoModelForCausalLM.from_pretrained(own).lm_head.weight for own in (base, "run"))
    start = before[AutoTokenizer.from_pretrained(base).encode(" no way", add_special_tokens=False)].mean(0)
    steps = (after[answer_tokens("run")["no_way"]] - start).abs()
    assert steps.median().item() == pytest.approx(0.04 * before.std().item(), rel=0.02)
    assert (after[:500] - before[:500]).abs().max().item() == pytest.approx(1e-4, rel=0.02)


def test_a_later_run_adds_a_label_and_keeps_the_others(shop):
    actions = ACTIONS | {"Hide": "hide_it_well"}
    asked = [(verb, *own[1:]) for own in ASKED for verb in actions]
    data = write_jsonl("more.jsonl", [shop_row("labels", *own, actions) for own in asked])
    sprout("sft", model_name_or_path=shop("labels"), dataset_name=data, use_peft=True, learning_rate=3e-3,
           max_steps=80, validation_fraction=0, output_dir="more")  # fmt: skip
    earlier = answer_tokens(shop("labels"))
    assert answer_tokens("more") == earlier | {"hide_it_well": max(earlier.values()) + 1}
    predictions = predict("more", [request(*own) for own in asked], constrain=False).prediction
    assert list(predictions) == [actions[verb] for verb, _, _ in asked]


def test_another_task_spells_its_answers_out(shop):
    rows = [{"prompt": f"Say {n}.", "completion": f"There is no_way to say {n} in so many words."} for n in range(4)]
    trainer, _ = trainer_for("sft", shop("labels"), rows)
    assert answer_tokens(shop("labels"))["no_way"] not in trainer.train_dataset[0]["input_ids"]


def test_dpo_and_grpo_go_on_with_the_same_tokens(shop):
    run, ids = shop("labels"), answer_tokens(shop("labels"))
    pairs = [{"prompt": own, "chosen": "send_it_now", "rejected": "no_way"} for own in MESSAGES]
    trainer, _ = trainer_for("dpo", run, pairs)
    row = trainer.train_dataset[0]
    assert (row["chosen_ids"][:-1], row["rejected_ids"][:-1]) == ([ids["send_it_now"]], [ids["no_way"]])

    Path("shop_reward.py").write_text(
        "def sends(completions, **_):\n    return [float('send' in str(c)) for c in completions]"
    )
    flags = {
        "dataset_name": write_jsonl("a.jsonl", [{"prompt": own} for own in MESSAGES]),
        "reward": "shop_reward.py:sends",
    }
    sprout("grpo", model_name_or_path=run, use_peft=True, beta=0.1, temperature=3, max_completion_length=3, max_steps=2,
           output_dir="grpo", **flags)  # fmt: skip
    assert read_jsonl("grpo/metrics.jsonl")[0]["kl"] == pytest.approx(0, abs=1e-6)
    stock = pipeline("text-generation", "grpo")  # an adapter again, whose base has the tokens
    assert stock([user(MESSAGES[0])])[0]["generated_text"][-1]["content"] == "send_it_now"


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (shop_rows("labels"), {"answer_tokens": "false"}),
        (shop_rows("labels")[::2], {}),
        (shop_rows("labels"), {"dataset_preparation": "trl"}),
        ([{"messages": own["messages"] * 2} for own in shop_rows("labels")], {}),
    ],
    ids=["turned off", "few rows", "prepared by TRL", "conversations"],
)
def test_other_runs_stay_adapters(shop, rows, flags):
    base = shop("labels").with_name("base")
    data = write_jsonl("a.jsonl", rows)
    sprout("sft", model_name_or_path=base, dataset_name=data, use_peft=True, max_steps=1, output_dir="run", **flags)
    assert Path("run/adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained("run").get_vocab() == AutoTokenizer.from_pretrained(base).get_vocab()


def test_a_flag_that_cannot_apply_is_refused(tiny, refused):
    data = write_jsonl("a.jsonl", shop_rows("labels"))
    assert "takes no new entries" in refused("sft", model_name_or_path=tiny, dataset_name=data, answer_tokens=True)
    assert "no two rows copy" in refused("sft", model_name_or_path=tiny, dataset_name=data, swap_values=True)
    assert "not a one-turn task" in refused("sft", model_name_or_path=tiny, omit_tools=True)


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama 3", "qwen2", "gemma3", "mistral"])
def test_llama_cpp_tokenizes_a_prompt_with_labels_as_transformers_does(family):
    rows = [{"prompt": f"Row {n}", "completion": LABELS[n % len(LABELS)]} for n in range(20)]
    sprout("sft", model_name_or_path=save_family(family), dataset_name=write_jsonl("a.jsonl", rows), max_steps=1,
           answer_tokens=True, output_dir="run")  # fmt: skip
    sprout("export", "run", "m.gguf")
    tokenizer = AutoTokenizer.from_pretrained("run")
    with llama_server("m.gguf") as address:
        for text in (*LABELS, " ".join(LABELS), "a note\nend"):
            prompt = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True, tokenize=False)
            ids = post(f"{address}/tokenize", {"content": prompt})["tokens"]
            assert ids == tokenizer.encode(prompt, add_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "server", [pytest.param("llama.cpp", marks=needs_llama_cpp), pytest.param("Ollama", marks=needs_ollama)]
)
def test_a_server_gives_the_trained_answers(shop, kind, server):
    sprout("export", run := shop(kind), "m.gguf", outtype="f16")
    schema = {"name": "answer", "schema": json.loads((run / "task.json").read_text())["schema"]}
    constraint = {
        "labels": {"grammar": "root ::= " + " | ".join(map(json.dumps, ACTIONS.values()))},
        "json": {"response_format": {"type": "json_schema", "json_schema": schema}},
        "tool_calls": {"tools": TOOLS},
    }[kind]
    with llama_server("m.gguf") if server == "llama.cpp" else ollama("m.Modelfile") as address:
        for asked in ASKED:
            asking = {"model": "my-model", "messages": [user(request(*asked))], "max_tokens": 60}
            replies = (post(f"{address}/v1/chat/completions", asking | more) for more in ({}, constraint))
            bare, held = (reply["choices"][0]["message"] for reply in replies)
            assert bare["content"] == expected_text(kind, *asked)
            if kind == "tool_calls":
                call = held["tool_calls"][0]["function"]
                assert call["name"] == ACTIONS[asked[0]]
                assert json.loads(call["arguments"]) == {"thing": asked[1], "who": asked[2]}
            else:
                assert held["content"] == bare["content"]


def test_a_label_is_not_cut_out_of_a_word():
    before, after, _ = with_labels("qwen2")
    row = {"prompt": [user("Hi")], "completion": [assistant("I know the catalogue")]}
    old, own = (RowTokenizer(tokenizer, 512).row(row)[0].ids.tolist() for tokenizer in (before, after))
    assert own == old


def test_corrections_of_one_tool_do_not_replace_the_tokens_that_were_learnt(shop):
    rows = [shop_row("json", "Send", *own[1:]) for own in REQUESTS[:12]]
    sprout("sft", model_name_or_path=shop("json"), dataset_name=write_jsonl("a.jsonl", rows), max_steps=1,
           output_dir="more")  # fmt: skip
    assert answer_tokens("more") == answer_tokens(shop("json"))

    rows += [shop_row("json", "Hide", *own[1:], {"Hide": "hide_it_well"}) for own in REQUESTS[:12]]
    sprout("sft", model_name_or_path=shop("json"), dataset_name=write_jsonl("b.jsonl", rows), max_steps=1,
           output_dir="new")  # fmt: skip
    (added,) = answer_tokens("new").keys() - answer_tokens(shop("json"))
    assert "hide_it_well" in added


def test_labels_that_are_tokens_already_get_soft_labels_and_stay_an_adapter():
    rows = [{"prompt": f"Row {n} {'abcdefghij'[n % 10] * 4}", "completion": str(n * 7 % 10)} for n in range(100)]
    sprout("sft", model_name_or_path=save_family("qwen2"), dataset_name=write_jsonl("a.jsonl", rows), max_steps=1,
           use_peft=True, validation_fraction=0, output_dir="run")  # fmt: skip
    assert json.loads(Path("run/run.json").read_text())["settings"]["soft_labels"]
    assert Path("run/adapter_config.json").exists()
