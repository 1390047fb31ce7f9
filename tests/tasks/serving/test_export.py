import json
from pathlib import Path

import pytest
import torch
from helpers import AWKWARD, WITHOUT_PACKAGE, logits_of, python, sprout, tiny_model, user, weights
from peft import PeftModel
from transformers import AutoModelForCausalLM


def live(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)


@pytest.mark.parametrize("flags", [{}, {"load_in_8bit": True}, {"lora_modules_to_save": "embed_tokens"}])
def test_a_merged_model_equals_the_adapter_on_the_full_precision_base(tuned, flags):
    sprout("sft", model_name_or_path=tuned, output_dir="a", use_peft=True, max_steps=2, learning_rate=1e-2, **flags)
    sprout("export", "a", "merged")
    merged = logits_of(AutoModelForCausalLM.from_pretrained("merged"))
    torch.testing.assert_close(merged, logits_of(live(tuned, "a")), atol=1e-4, rtol=0)
    assert not torch.allclose(merged, logits_of(AutoModelForCausalLM.from_pretrained(tuned)), atol=1e-2)


@pytest.mark.long
def test_llama_needs_no_custom_code_and_gives_the_same_logits(tuned, adapter, tokenizer):
    sprout("export", adapter, "llama", format="llama")
    assert not list(Path("llama").glob("*.py"))
    code = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("llama"), AutoTokenizer.from_pretrained("llama")
assert type(model).__name__ == "LlamaForCausalLM" and tokenizer.eos_token_id in model.generation_config.eos_token_id
torch.save(model(torch.arange(5, 45)[None]).logits, "logits.pt")
print(tokenizer.apply_chat_template([{user(AWKWARD)!r}], add_generation_prompt=True)["input_ids"])
"""
    ids = json.loads(python(WITHOUT_PACKAGE + code))
    assert ids == tokenizer.apply_chat_template([user(AWKWARD)], add_generation_prompt=True)["input_ids"]
    torch.testing.assert_close(torch.load("logits.pt"), logits_of(live(tuned, adapter)), atol=1e-4, rtol=0)


def test_half_is_stored_small_and_loaded_as_float32(tuned):
    sprout("export", tuned, "half", half=True)
    assert {tensor.dtype for tensor in weights("half").values()} == {torch.float16}
    assert AutoModelForCausalLM.from_pretrained("half").dtype == torch.float32


def test_learned_positions_have_no_llama_form(tokenizer, refused):
    tiny_model(len(tokenizer), position_embedding_type="learned").save_pretrained("m")
    tokenizer.save_pretrained("m")
    for format in ("llama", "gguf"):
        assert "learned positions" in refused("export", "m", "out", format=format)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("out", "flags"), [("out", {"half": True}), ("out", {"dtype": "float16"}), ("out.gguf", {"outtype": "f16"})]
)
def test_a_weight_beyond_float16_is_refused(tokenizer, refused, out, flags):
    model = tiny_model(len(tokenizer))
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 70_000
    model.save_pretrained("large")
    tokenizer.save_pretrained("large")
    assert "layers.1.mlp.up_proj" in refused("export", "large", out, **flags) and not Path(out).exists()
