"""Models that users bring: other families' templates, base models, added tokens and quantized weights."""

import copy
import json
import re
from datetime import datetime
from pathlib import Path

import pytest
import torch
from helpers import assistant, logits_of, losses, same_weights, sprout, user, weights, write_jsonl
from peft import LoraConfig, get_peft_model
from templates import FOLDER, tokenizer_for
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

from sprout_hf.loading.models import load_model
from sprout_hf.trainers import configs

CHAT = [user("Hi?"), assistant("Oak."), user("More?"), assistant("Elm!")]
MEMORISE = {"learning_rate": 1e-2, "max_steps": 70, "assistant_only_loss": True}


def save_model(template, folder="base", missing_embeddings=0, dtype=torch.float32, **changes):
    tokenizer = copy.deepcopy(tokenizer_for(template))
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer) - missing_embeddings, tie_word_embeddings=True, **sizes)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_jsonl("chat.jsonl", [{"messages": CHAT}])
    return {"model_name_or_path": folder, "dataset_name": "chat.jsonl"}


def stock_answers(folder, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts = (tokenizer.apply_chat_template(CHAT[:n], add_generation_prompt=True, return_tensors="pt") for n in (1, 3))
    outputs = ((own, model.generate(**own, max_new_tokens=30, do_sample=False, **options)) for own in prompts)
    return [tokenizer.decode(output[0, own["input_ids"].shape[1] :]) for own, output in outputs]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>"),
        ("llama3_1_v2", "{}<|eot_id|>"),
        ("phi3", "{}<|end|>"),
        ("deepseek_r1_distill", "\n</think>\n\n{}<｜end▁of▁sentence｜>"),
    ],
)
@pytest.mark.long
def test_both_answers_are_learnt_and_stock_generate_stops(template, form):
    sprout("sft", **save_model(template), **MEMORISE, output_dir="out")
    assert stock_answers("out") == [form.format("Oak."), form.format("Elm!")]


@pytest.mark.parametrize("source", ["a model", "a file"])
@pytest.mark.long
def test_a_base_model_is_taught_to_chat(refused, source):
    base = save_model("phi3", chat_template=None)
    assert "--chat_template_path" in refused("sft", **base, output_dir="out")
    save_model("gemma3", "teacher", eos_token="<end_of_turn>")
    teacher = {"chat_template_path": "teacher"}
    if source == "a file":
        teacher = {"chat_template_path": FOLDER / "phi3.jinja", "eos_token": "<|end|>"}
    sprout("sft", **base, **teacher, **MEMORISE, output_dir="out")
    stop = "<|end|>" if source == "a file" else "<end_of_turn>"
    assert stock_answers("out") == [f"Oak.{stop}", f"Elm!{stop}"]


def test_an_adapter_stops_under_stock_generate_where_its_base_would_not(capsys):
    sprout("sft", **save_model("qwen2_5_base"), use_peft=True, **MEMORISE, output_dir="out")
    assert stock_answers("out") == ["Oak.<|im_end|></s>", "Elm!<|im_end|></s>"]
    assert "Note" not in capsys.readouterr().err
    stop = tokenizer_for("qwen2_5_base").convert_tokens_to_ids("<|im_end|>")
    sprout("export", "out", "merged")
    for folder in ("out", "merged"):
        assert stop in json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]
    assert re.search(rf"eos_token_id = \[.*{stop}\]", Path("out/README.md").read_text())


def test_an_adapter_trains_the_embedding_of_a_stop_token_that_is_new_to_its_base():
    base = save_model("phi3", chat_template=None)
    template = {"chat_template_path": FOLDER / "phi3.jinja", "eos_token": "<|end|>"}
    sprout("sft", **base, **template, use_peft=True, max_steps=2, output_dir="out")
    sprout("export", "out", "merged")
    stop = tokenizer_for("phi3").convert_tokens_to_ids("<|end|>")
    before, after = (AutoModelForCausalLM.from_pretrained(name).lm_head.weight[stop] for name in ("base", "merged"))
    assert not torch.equal(before, after)


@pytest.mark.parametrize("lora", [{}, {"use_peft": True}])
def test_generation_settings_that_have_no_effect_do_not_stop_a_save(lora):
    run = save_model("phi3")
    settings = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0, "repetition_penalty": 1.1}
    Path("base/generation_config.json").write_text(json.dumps(settings))
    sprout("sft", **run, **lora, max_steps=1, output_dir="out")
    sprout("export", "base", "exported")
    for folder in ("out", "exported"):
        saved = json.loads(Path(folder, "generation_config.json").read_text())
        assert saved["repetition_penalty"] == 1.1 and not saved.get("do_sample")


def test_a_run_keeps_the_date_that_its_template_prints(monkeypatch):
    run = save_model("llama3_2") | {"max_steps": 3, "resume": True}

    def on_day(day):
        monkeypatch.setattr(configs, "datetime", type("Clock", (datetime,), {"now": lambda: datetime(2031, 5, day)}))

    on_day(4)
    sprout("sft", **run, output_dir="whole")
    sprout("sft", **run, output_dir="paused", stop_after=1)
    on_day(5)
    sprout("sft", **run, output_dir="paused")
    sprout("sft", **run, output_dir="later")
    assert same_weights("whole", "paused") and not same_weights("whole", "later")


def test_check_shows_the_text_that_a_template_removes(capsys):
    base = save_model("deepseek_r1_distill_v2")
    write_jsonl("chat.jsonl", [{"messages": [CHAT[0], assistant("<think>Trees grow.</think>Oak."), *CHAT[2:]]}])
    sprout("check", **base, assistant_only_loss="false")
    shown = capsys.readouterr()
    assert re.search(r"removes text of the assistant.*Trees grow\.", shown.err) and "FAILED" not in shown.out


def test_check_passes_where_a_conversation_is_several_examples(capsys):
    sprout("check", **save_model("qwen3"), assistant_only_loss=True)
    assert "ok      the inference prompt is a prefix" in capsys.readouterr().out


def test_a_saved_4_bit_model_loads_trains_and_exports(refused):
    base = save_model("phi3")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu").save_pretrained("small")
    AutoTokenizer.from_pretrained("base").save_pretrained("small")
    base["model_name_or_path"] = "small"
    assert "--use_peft" in refused("sft", **base, output_dir="out")
    sprout("sft", **base, use_peft=True, max_steps=10, learning_rate=1e-2, output_dir="out")
    assert losses("out")[-1]["loss"] < losses("out")[0]["loss"] - 0.1
    sprout("export", "out", "merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert "quantization_config" not in merged.config.to_dict() and merged.dtype == torch.float32
    torch.testing.assert_close(logits_of(merged), logits_of(load_model("out")[0]), atol=2e-2, rtol=0)


@pytest.mark.parametrize("padded_to", [None, 64])
@pytest.mark.parametrize(
    "ends", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [1]}]
)
def test_an_adapter_that_added_tokens_loads_as_it_was_saved(padded_to, ends):
    save_model("phi3")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), padded_to, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, **ends))
    adapted.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    sprout("export", "adapter", "merged")
    for loaded in (load_model("adapter", keep_adapter=True)[0], AutoModelForCausalLM.from_pretrained("merged")):
        torch.testing.assert_close(logits_of(loaded), logits_of(adapted), atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [{}, {"use_peft": True}])
def test_more_tokens_than_embeddings(refused, lora):
    base = save_model("phi3", missing_embeddings=1)  # the last token, which ends a text
    assert "--resize_token_embeddings" in refused("sft", **base, **lora, output_dir="out")
    assert "embeddings" in refused("generate", "base", plain=True)
    sprout("sft", **base, **lora, resize_token_embeddings=True, max_steps=2, output_dir="out")
    assert logits_of(load_model("out")[0]).shape[-1] == len(tokenizer_for("phi3"))


def test_a_lora_flag_is_used_or_refused(refused, adapter):
    base, targets = save_model("phi3"), ["q_proj", "c_attn", "fc1"]
    assert refused("sft", **base, use_peft=True, lora_target_modules=targets).endswith("target named c_attn, fc1")
    assert "--lora_r would have no effect without --use_peft" in refused("sft", **base, lora_r=3)
    for rank in (3, 16):  # the second is the default
        assert "another --lora_r" in refused("sft", model_name_or_path=adapter, use_peft=True, lora_r=rank)


def test_export_keeps_the_bases_type_on_request():
    sprout("sft", **save_model("phi3", dtype=torch.bfloat16), use_peft=True, max_steps=2, output_dir="out")
    sprout("export", "out", "wide")
    sprout("export", "out", "own", dtype="auto")
    assert AutoModelForCausalLM.from_pretrained("own").dtype == torch.bfloat16
    assert all(torch.equal(own.bfloat16(), weights("own")[name]) for name, own in weights("wide").items())
