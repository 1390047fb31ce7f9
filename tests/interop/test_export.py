import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import WITHOUT_PACKAGE, logits_of, python, sprout, tiny_model, user, weights
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

AWKWARD = "Beep  boop! I'LL pay 12345 for a café…\n\n 🐱 wait...!!!\nnext  "


def live(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)


@pytest.mark.parametrize("flags", [{}, {"load_in_8bit": True}, {"lora_modules_to_save": "embed_tokens"}])
def test_a_merged_model_equals_the_adapter_on_the_full_precision_base(tuned, flags):
    sprout("sft", model_name_or_path=tuned, output_dir="a", use_peft=True, max_steps=2, learning_rate=1e-2, **flags)
    sprout("export", "a", "merged")
    merged = logits_of(AutoModelForCausalLM.from_pretrained("merged"))
    torch.testing.assert_close(merged, logits_of(live(tuned, "a")), atol=1e-4, rtol=0)
    assert not torch.allclose(merged, logits_of(AutoModelForCausalLM.from_pretrained(tuned)), atol=1e-2)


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


def test_gguf_holds_every_weight(tuned):
    gguf = pytest.importorskip("gguf")
    sprout("export", tuned, "m.gguf")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("m.gguf").tensors}
    saved = weights(tuned)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    expected = {names.get_name(name, try_suffixes=[".weight"]): weight for name, weight in saved.items()}
    # llama.cpp rotates neighbouring channels, where Sprout pairs each with the one half a head away.
    neighbours = [16 * head + 8 * half + channel for head in range(2) for channel in range(8) for half in range(2)]
    expected |= {name: weight[neighbours] for name, weight in expected.items() if re.search(r"attn_[qk]\.", name)}
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on PATH")
def test_llama_cpp_gives_the_same_ids_and_greedy_story():
    def run(*command):
        done = subprocess.run([*command, "-m", "m.gguf"], capture_output=True, stdin=subprocess.DEVNULL, check=True)
        return done.stdout.decode()

    from sprout_hf import nano_path

    sprout("export", "sprout-nano", "m.gguf")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(nano_path()), AutoTokenizer.from_pretrained(nano_path())
    text = f"<|user|>\n{AWKWARD}<|end|>{os.linesep}" + Path(__file__).read_text("utf-8")
    Path("text").write_text(text, "utf-8")
    assert json.loads(run("llama-tokenize", "-f", "text", "--ids", "--no-escape")) == tokenizer.encode(text)

    prompt = "<|user|>\nWrite a short story.\nWords: cat, river, brave<|end|>\n<|assistant|>\n"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    story = tokenizer.decode(model.generate(ids, do_sample=False)[0, ids.shape[1] :], skip_special_tokens=True)
    exact = ["--temp", "0", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-n", str(512 - ids.shape[1])]
    written = run("llama-completion", "-p", prompt, "-no-cnv", "--no-display-prompt", "--no-escape", *exact)
    assert written.replace("[end of text]", "").strip() == story.strip()
