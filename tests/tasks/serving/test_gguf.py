"""GGUF files and Modelfiles. With llama.cpp and Ollama on the PATH, those run them."""

import errno
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from families import FAMILIES, save_family
from helpers import AWKWARD, STORIES, assistant, greedy_answer, sprout, user, weights
from servers import needs_llama_cpp, needs_ollama, ollama, ollama_chat, ollama_prompt
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf import nano_path
from sprout_hf.engine.families import family_of

gguf = pytest.importorskip("gguf")


def llama_cpp(*command):
    done = subprocess.run([*command, "-m", "m.gguf"], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode(errors="replace")


@pytest.mark.parametrize(("outtype", "error"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_a_file_holds_every_weight_with_the_adapter_merged(adapter, outtype, error):
    sprout("export", adapter, "m.gguf", outtype=outtype)
    sprout("export", adapter, "merged")
    stored = gguf.GGUFReader("m.gguf").tensors
    tensors = {own.name: torch.tensor(gguf.quants.dequantize(own.data, own.tensor_type)) for own in stored}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    expected = {names.get_name(name, try_suffixes=[".weight"]): weight for name, weight in weights("merged").items()}
    # llama.cpp rotates neighbouring channels, where Sprout pairs each with the one half a head away.
    neighbours = [16 * head + 8 * half + channel for head in range(2) for channel in range(8) for half in range(2)]
    expected |= {name: weight[neighbours] for name, weight in expected.items() if re.search(r"attn_[qk]\.", name)}
    torch.testing.assert_close(tensors, expected, atol=error, rtol=0)
    assert {own.tensor_type.name for own in stored} == {"F32", outtype.upper()}


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("qwen3.5", {}, "qwen3_5"),
        ("granite4", {}, "Mamba layers"),
        ("granite4 dense", {"position_embedding_type": "nope"}, "without RoPE"),
        ("gemma3", {"query_pre_attn_scalar": 7}, "attention scale"),
        ("smollm3", {"no_rope_layer_interval": 2}, "order of layers"),
    ],
)
def test_what_is_not_written_is_refused_with_the_commands_that_do_it(refused, family, config, cause):
    message = refused("export", save_family(family, "my model", **config), "m.gguf")
    assert cause in message and "convert_hf_to_gguf.py merged" in message and not Path("m.gguf").exists()
    sprout(*shlex.split(message.split("`")[1])[1:])
    assert Path("merged/model.safetensors").exists()


def test_a_sentencepiece_prompt_that_llama_cpp_would_change_is_refused(refused):
    Path(save_family("mistral"), "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    assert "tokenize this model's prompts differently" in refused("export", "model", "m.gguf")


@pytest.mark.parametrize("out", ["m.gguf", "folder"])
def test_a_write_that_runs_out_of_room_names_the_systems_reason(tiny, refused, out):
    resource = pytest.importorskip("resource")
    sprout("export", tiny, "whole.gguf")
    largest = max(gguf.GGUFReader("whole.gguf").tensors, key=lambda tensor: tensor.n_bytes)
    before, limits = set(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    # A limit on a file's size cuts a write short as a full disk does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest.data_offset + largest.n_bytes // 2, limits[1]))
    try:
        message = refused("export", tiny, out, format="gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}" in message and os.strerror(errno.EFBIG) in message
    assert set(Path().iterdir()) == before


def test_a_modelfile_is_replaced_until_it_is_edited(tiny, labeller):
    for model, edit in ((tiny, ""), (labeller, "SYSTEM mine\n"), (tiny, "")):
        sprout("export", model, "m.gguf")
        Path("m.gguf").unlink()
        Path("m.Modelfile").write_text(Path("m.Modelfile").read_text() + edit)
    lines = Path("m.Modelfile").read_text().splitlines()
    assert {"FROM ./m.gguf", 'PARAMETER stop "<|end|>"', "PARAMETER temperature 0", "SYSTEM mine"} <= set(lines)


@needs_llama_cpp
@pytest.mark.parametrize(
    "family",
    ["sprout", *(name for name, row in FAMILIES.items() if family_of(row[0]).gguf and name != "granite4"), "smollm2"],
)
def test_llama_cpp_gives_the_same_ids_and_greedy_answer(family):
    if family == "smollm2" and not os.environ.get("SPROUT_TEST_HUB"):
        pytest.skip("set SPROUT_TEST_HUB to download SmolLM2")
    name = {"sprout": nano_path(), "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}.get(family) or save_family(family)
    sprout("export", name, "m.gguf")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    text = f"{AWKWARD} {STORIES[0]}{re.sub(r'<[|/a-z_]+>', '', Path(__file__).read_text('utf-8'))}"
    prompt = STORIES[1][:200].strip()
    if tokenizer.chat_template:  # llama.cpp adds the BOS token itself
        chats = [[user(text), assistant("Oak."), user("More?")], [user(prompt)]]
        text, prompt = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    else:
        text += tokenizer.eos_token
    expected, ids = (tokenizer.encode(own, add_special_tokens=not tokenizer.chat_template) for own in (text, prompt))
    if gguf.GGUFReader("m.gguf").get_field("tokenizer.ggml.add_bos_token").contents():
        text, prompt = (own.removeprefix(tokenizer.bos_token) for own in (text, prompt))
    Path("text").write_bytes(text.encode())
    assert json.loads(llama_cpp("llama-tokenize", "-f", "text", "--ids", "--no-escape")) == expected

    ids = torch.tensor([ids])
    new_ids = model.generate(ids, do_sample=False, max_new_tokens=30)[0, ids.shape[1] :]
    answer = "".join(tokenizer.decode([token], True) for token in new_ids)  # so that a bad byte spoils no other
    exact = ["--temp", "0", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-n", "30", "-c", "512"]
    written = llama_cpp("llama-completion", "-p", prompt, "-no-cnv", "--no-display-prompt", "--no-escape", *exact)
    found, expected = (
        re.sub(r"[^!-~]|\[end of text\]", "", own) for own in (written, answer)
    )  # some bytes are no text
    assert found == expected and len(found) > 10


@needs_ollama
@pytest.mark.parametrize("family", ["sprout", "llama 3", "qwen2", "gemma3"])
def test_ollama_writes_the_prompts_that_transformers_does(labeller, family):
    name = labeller if family == "sprout" else save_family(family)
    sprout("export", name, "m.gguf")
    tokenizer, turns = AutoTokenizer.from_pretrained(name), [user("The cat 0"), assistant("animal"), user("The rose 1")]
    with ollama("m.Modelfile") as address:
        for messages in (turns[:1], [{"role": "system", "content": "Be kind."}, *turns]):
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert ollama_prompt(address, messages) == expected.removeprefix(tokenizer.bos_token or "")
            answered = ollama_chat(address, messages, options={"num_predict": 20})
            assert answered["prompt_eval_count"] == len(tokenizer.encode(expected, add_special_tokens=False))
            if family == "sprout":
                model = AutoModelForCausalLM.from_pretrained(name)
                assert answered["message"]["content"] == greedy_answer(model, tokenizer, messages)
