import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import sprout, tiny_model, weights
from safetensors.torch import save_file


def test_an_adapter_finds_its_base_from_anywhere_and_notices_a_change(tiny, refused, monkeypatch):
    shutil.copytree(tiny, "base")
    sprout("sft", model_name_or_path="base", use_peft=True, max_steps=1, output_dir="adapter")
    monkeypatch.chdir("adapter")
    sprout("generate", ".", max_new_tokens=1)
    tiny_model(800, seed=1).save_pretrained("../base")
    assert "no longer the model" in refused("generate", ".")
    shutil.rmtree("../base")
    assert "base of the adapter . is gone" in refused("generate", ".")


def test_an_adapter_notices_a_change_of_a_base_in_pytorchs_format(tiny, refused):
    shutil.copytree(tiny, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(weights(tiny), "base/pytorch_model.bin")
    sprout("sft", model_name_or_path="base", use_peft=True, max_steps=1, output_dir="adapter")
    torch.save(tiny_model(800, seed=1).state_dict(), "base/pytorch_model.bin")
    assert "no longer the model" in refused("generate", "adapter")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [("cut", "deserializing"), ("missing tensor", "2 of its weights are missing"), ("config", "JSON")],
)
def test_a_damaged_model_is_refused_with_the_cause(tiny, refused, damage, cause):
    shutil.copytree(tiny, "m")
    if damage == "cut":
        Path("m/model.safetensors").write_bytes(Path("m/model.safetensors").read_bytes()[:3000])
    elif damage == "config":
        Path("m/config.json").write_text("{")
    else:
        save_file({k: v for k, v in weights(tiny).items() if "up_proj" not in k}, "m/model.safetensors")
    assert cause in refused("sft", model_name_or_path="m", output_dir="out")
    assert not Path("out").exists()


def test_remote_code_is_never_run(tiny, refused):
    shutil.copytree(tiny, "m")
    config = json.loads(Path("m/config.json").read_text()) | {"model_type": "other"}
    Path("m/config.json").write_text(json.dumps(config))
    Path("m/configuration_sprout.py").write_text("open('ran', 'w')")
    assert "custom code" in refused("generate", "m")
    assert not Path("ran").exists()


@pytest.mark.parametrize("change", ["another prefix", "one more tensor", "one tensor fewer"])
def test_every_tensor_of_an_adapter_is_used_or_it_is_refused(adapter, refused, change):
    tensors = weights(shutil.copytree(adapter, "foreign"))
    name, tensor = next(iter(tensors.items()))
    tensors = {
        "another prefix": {key.replace("base_model.model.", "policy."): own for key, own in tensors.items()},
        "one more tensor": tensors | {name.replace("layers.0", "layers.7"): tensor.clone()},
        "one tensor fewer": {key: own for key, own in tensors.items() if key != name},
    }[change]
    save_file(tensors, "foreign/adapter_model.safetensors")
    assert "do not fit its base" in refused("export", "foreign", "out") and not Path("out").exists()
    assert "do not fit its base" in refused("sft", model_name_or_path="foreign", use_peft=True)


def test_a_config_that_leaves_weights_unused_is_refused(tiny, refused):
    config = Path(shutil.copytree(tiny, "shallow"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    assert "no place for" in refused("export", "shallow", "out")
