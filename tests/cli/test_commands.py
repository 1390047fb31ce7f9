import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, python, sprout, user
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf import nano_path
from sprout_hf.cli import COMMANDS
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.help import RECIPES
from sprout_hf.engine.sampler import Sampling
from sprout_hf.training import (
    ArchitectureArguments,
    DataArguments,
    DPOArguments,
    ModelArguments,
    ORPOArguments,
    PretrainArguments,
    SFTArguments,
)
from sprout_hf.training.methods import recipe_settings
from sprout_hf.training.pairs import PairOptions
from sprout_hf.training.rounds import RoundOptions

CONFIGS = ROOT / "recipes/configs"
CLASSES = {
    "pretrain": (ArchitectureArguments, DataArguments, PretrainArguments),
    "drill": (ModelArguments, DataArguments, SFTArguments),
    "sft": (ModelArguments, DataArguments, SFTArguments),
    "dpo": (ModelArguments, DataArguments, DPOArguments),
    "orpo": (ModelArguments, DataArguments, ORPOArguments),
    "rounds": (ModelArguments, RoundOptions, DPOArguments),
    "pairs": (PairOptions, Sampling),
}


def test_the_overview_does_not_wait_for_torch():
    words = [sys.executable, "-X", "importtime", "-m", "sprout_hf", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert "sprout_hf.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.long
def test_commands_that_only_run_a_model_wait_for_no_trainer_and_need_no_extra():
    loaded = python("import sys, sprout_hf.cli.inference, sprout_hf.cli.sharing; print(*sys.modules)").split()
    assert {"trl", "evaluate", "gradio", "gguf", "tinker", "fastapi"} & set(loaded) == set()
    assert "trl" not in python("import sys, sprout_hf.evaluation.compare; print(*sys.modules)").split()


@pytest.mark.long
def test_answering_imports_nothing_that_only_training_needs(labeller):
    code = """
import io, sys, sprout_hf
from sprout_hf.cli import main
sys.stdin = io.StringIO("The cat 1")
main(["chat", sys.argv[1]])
main(["predict", sys.argv[1], sys.argv[2], "--out", "out.csv"])
sprout_hf.load(sys.argv[1])("The cat 1")
print(*sys.modules)"""
    loaded = python(code, labeller, labeller.with_name("data.csv")).split()
    training = r"trl$|sklearn$|transformers\.train(er|ing_args)$|sprout_hf\.(trainers|runs|tasks\.training)$"
    assert "sprout_hf.engine.sampler" in loaded and [name for name in loaded if re.match(training, name)] == []


@pytest.mark.long
def test_sft_waits_for_no_other_method():
    loaded = python("import sys, sprout_hf.recipes.sft; print(*sys.modules)").split()
    assert [name for name in loaded if re.search("(dpo|orpo|kto|grpo)_trainer", name)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_refuses_an_unknown_flag(name, capsys, refused):
    with pytest.raises(SystemExit) as exit:
        sprout(name, "--help-all")
    assert exit.value.code == 0 and f"usage: sprout {name}" in capsys.readouterr().out
    required = {
        "prepare": ["a.csv", "--out", "out"],
        "pairs": ["--prompts", "a.csv", "--out", "out"],
        "chain": ["a.txt", "--output_dir", "out"],
        "evaluate": ["model"],
        "review": ["model", "a.csv"],
        "predict": ["model", "a.csv", "--out", "out.csv"],
        **dict.fromkeys(["convert", "export", "push"], ("from", "to")),
    }
    assert "no_such_flag" in refused(name, *required.get(name, []), "--no_such_flag")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_help_is_short_comes_at_once_and_has_the_real_flags_and_defaults(name):
    words = [sys.executable, "-X", "importtime", "-m", "sprout_hf", name, "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert len(done.stdout.splitlines()) <= 50 and "torch" not in done.stderr
    parser = Parser(name, None, *recipe_settings(name))
    assert set(re.findall(r"--[\w-]+", done.stdout)) <= parser._option_string_actions.keys()
    defaults = {key: value for part in parser.parse([]) for key, value in vars(part).items()}
    shown = re.findall(r"(?m)^  --(\w+).*\[(.+)\]$", done.stdout)
    assert len(shown) > 4
    for flag, value in shown:
        assert defaults[flag] == (value if isinstance(defaults[flag], str) else float(value)), flag


def test_an_unknown_command_lists_the_known_ones(refused):
    assert "sft" in refused("tune")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_config_is_found_by_name_and_takes_effect(path):
    parser = Parser("test", None, *CLASSES[path.stem.partition("-")[0]])
    parsed = parser.parse(["--config", f"{path.parent.name}/{path.stem}"])
    settings = {name: value for part in parsed for name, value in vars(part).items()}
    for key, written in yaml.safe_load(path.read_text()).items():
        assert settings[key] == (float(written) if isinstance(settings[key], float) else written), key


def test_generate_streams_what_transformers_would_write(capsys):
    sprout("generate", words="cat, river", sentence="It was a   good day.", features="Dialogue", temperature=0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(nano_path()), AutoTokenizer.from_pretrained(nano_path())
    request = user("Write a short story.\nWords: cat, river\nRandom sentence: It was a good day.\nFeatures: Dialogue")
    inputs = tokenizer.apply_chat_template([request], add_generation_prompt=True, return_tensors="pt")
    story = model.generate(**inputs, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert capsys.readouterr().out.startswith(tokenizer.decode(story, skip_special_tokens=True))


def test_generate_repeats_a_seed_and_takes_an_adapter(adapter, capsys):
    stories = []
    for seed in (1, 1, 2):
        capsys.readouterr()
        sprout("generate", adapter, seed=seed, max_new_tokens=40)
        stories.append(capsys.readouterr().out)
    assert stories[0] == stories[1] != stories[2]


def test_generate_refuses_what_cannot_be_a_prompt(tiny, refused):
    assert "<|end|>" in refused("generate", tiny, prompt="Stop <|end|> here")
    assert "tokens" in refused("generate", tiny, prompt="word " * 600)
    assert "either" in refused("generate", tiny, prompt="Hello", words="cat")


@pytest.mark.parametrize("version", [1, 2])
def test_the_embedded_model_is_small_stored_in_half_and_loaded_in_full(version):
    folder = Path(nano_path(version))
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 8e6
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.float16}
    assert model.dtype == torch.float32 and model.num_parameters() <= 4e6
    assert model.config.max_position_embeddings == 512


@pytest.mark.parametrize("name", ["configuration_sprout.py", "modeling_sprout.py", "tokenization_sprout.py"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_embedded_model_carries_todays_code(name, version):
    assert Path(nano_path(version), name).read_text() == (ROOT / "sprout_hf/model" / name).read_text()


def test_a_negated_switch_says_that_it_turns_something_off(capsys):
    with pytest.raises(SystemExit):
        sprout("sft", "--help-all")
    text = " ".join(capsys.readouterr().out.split())
    assert all(f"--no_{name} Turn --{name} off." in text for name in ("eval_on_start", "master_weights"))
