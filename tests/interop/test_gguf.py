"""GGUF files and Modelfiles. With llama.cpp and Ollama on the PATH, those run them."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import AWKWARD, STORIES, assistant, greedy_answer, sprout, user, weights
from templates import FOLDER
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

from sprout_hf import nano_path

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on the PATH")

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 16}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
HEADERS = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
CHATML = ["<|im_end|>", "<|im_start|>"]
# Each has its architecture, its way of splitting text, its template, its special tokens, and more of its config.
FAMILIES = {
    "llama 3": ("llama", r"\p{N}{1,3}", "llama3", HEADERS, {"rope_parameters": LLAMA_3_ROPE}),
    "llama 2": ("llama", None, None, ["</s>", "<s>", "<unk>"], {"attention_bias": True}),
    "qwen2": ("qwen2", r"\p{N}", "qwen2_5", CHATML, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", r"\p{N}", "qwen3", CHATML, {"head_dim": 32}),
}  # fmt: skip


def save_family(name):
    kind, digits, template, special, more = FAMILIES[name]
    if digits:
        backend = Tokenizer(models.BPE(ignore_merges=kind == "llama"))
        split = pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.decoder, first = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        backend.train_from_iterator([*STORIES, "12345 " * 99], trainers.BpeTrainer(vocab_size=600, **first))
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator(STORIES, trainers.BpeTrainer(vocab_size=500))
        rules = json.loads(backend.to_str())["model"]
        vocabulary = {
            token: number for number, token in enumerate([*(f"<0x{n:02X}>" for n in range(256)), *rules["vocab"]])
        }
        backend.model = models.BPE(vocabulary, list(map(tuple, rules["merges"])), byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(special)
    named = {"eos_token": special[0]} | ({"bos_token": special[1]} if kind == "llama" else {})
    if kind == "llama":
        start = (special[1], backend.token_to_id(special[1]))
        backend.post_processor = processors.TemplateProcessing(f"{special[1]} $A", special_tokens=[start])
    tokenizer = TokenizersBackend(tokenizer_object=backend, **named, **{"unk_token": "<unk>"} if not digits else {})
    tokenizer.chat_template = template and (FOLDER / f"{template}.jinja").read_text("utf-8")
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer) + 3, eos_token_id=tokenizer.eos_token_id, **sizes | more
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for vector in (own for own in model.parameters() if own.ndim == 1):
            vector.add_(0.3 * torch.randn_like(vector))
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model"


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


def test_another_architecture_is_refused_by_name(tokenizer, refused):
    AutoConfig.for_model("gpt2").save_pretrained("m")
    assert "for gpt2" in refused("export", "m", "m.gguf") and not Path("m.gguf").exists()


def test_a_modelfile_is_replaced_until_it_is_edited(tiny, labeller):
    for model, edit in ((tiny, ""), (labeller, "SYSTEM mine\n"), (tiny, "")):
        sprout("export", model, "m.gguf")
        Path("m.gguf").unlink()
        Path("m.Modelfile").write_text(Path("m.Modelfile").read_text() + edit)
    lines = Path("m.Modelfile").read_text().splitlines()
    assert {"FROM ./m.gguf", 'PARAMETER stop "<|end|>"', "PARAMETER temperature 0", "SYSTEM mine"} <= set(lines)


@needs_llama_cpp
@pytest.mark.parametrize("family", ["sprout", *FAMILIES, "smollm2"])
def test_llama_cpp_gives_the_same_ids_and_greedy_answer(family):
    if family == "smollm2" and not os.environ.get("SPROUT_TEST_HUB"):
        pytest.skip("set SPROUT_TEST_HUB to download SmolLM2")
    name = {"sprout": nano_path(), "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}.get(family) or save_family(family)
    sprout("export", name, "m.gguf")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    text = f"{AWKWARD} {STORIES[0]}{re.sub(r'<[|/a-z_]+>', '', Path(__file__).read_text('utf-8'))}{tokenizer.eos_token}"
    Path("text").write_bytes(text.encode())
    assert json.loads(llama_cpp("llama-tokenize", "-f", "text", "--ids", "--no-escape")) == tokenizer.encode(text)

    ids = tokenizer(prompt := STORIES[1][:200].strip(), return_tensors="pt").input_ids
    answer = tokenizer.decode(model.generate(ids, do_sample=False, max_new_tokens=30)[0, ids.shape[1] :], True)
    exact = ["--temp", "0", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-n", "30", "-c", "512"]
    written = llama_cpp("llama-completion", "-p", prompt, "-no-cnv", "--no-display-prompt", "--no-escape", *exact)
    found, expected = (
        re.sub(r"[^!-~]|\[end of text\]", "", own) for own in (written, answer)
    )  # some bytes are no text
    assert found == expected and len(found) > 10


@pytest.fixture
def ollama():
    """A server of our own. The result sends it a conversation."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": host, "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "*"}
    environment.pop("OLLAMA_MODELS", None)
    server = subprocess.Popen(
        ["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def chat(messages, **more):
        subprocess.run(["ollama", "create", "m", "-f", "m.Modelfile"], env=environment, check=True, capture_output=True)
        request = {"model": "m", "messages": messages, "stream": False, **more}
        return json.load(direct.open(f"http://{host}/api/chat", json.dumps(request).encode()))

    while server.poll() is None:
        with suppress(OSError), direct.open(f"http://{host}"):
            break
        time.sleep(0.05)
    yield chat
    server.terminate()
    server.wait()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")
@pytest.mark.parametrize("family", ["sprout", "llama 3", "qwen2"])
def test_ollama_writes_the_prompts_that_transformers_does(ollama, labeller, family):
    name = labeller if family == "sprout" else save_family(family)
    sprout("export", name, "m.gguf")
    tokenizer, turns = AutoTokenizer.from_pretrained(name), [user("The cat 0"), assistant("animal"), user("The rose 1")]
    for messages in (turns[:1], [{"role": "system", "content": "Be kind."}, *turns]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rendered = ollama(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == expected.removeprefix(tokenizer.bos_token or "")
        answered = ollama(messages, options={"num_predict": 20})
        assert answered["prompt_eval_count"] == len(tokenizer.encode(expected, add_special_tokens=False))
        if family == "sprout":
            model = AutoModelForCausalLM.from_pretrained(name)
            assert answered["message"]["content"] == greedy_answer(model, tokenizer, messages)
