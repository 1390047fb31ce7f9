"""What was made on the first `sprout-nano` stays on its weights, now that the name means newer ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import logits_of, losses, sprout
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, pipeline

from sprout_hf import SproutError, nano_path
from sprout_hf.assets import SAMPLE_PROMPTS, SAMPLE_STORIES
from sprout_hf.client import Datum, ModelInput, ServiceClient
from sprout_hf.hub.uploads import make_portable
from sprout_hf.loading.models import load_model
from sprout_hf.storage import sha256_of

OLD = "nano-adapter"


def newest(**options):
    return AutoModelForCausalLM.from_pretrained(nano_path(), **options)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


LOADERS = {
    "ours": lambda name: load_model(name, device="cpu")[0],
    "auto": AutoModelForCausalLM.from_pretrained,
    "pipeline": lambda name: pipeline("text-generation", name, device="cpu").model,
}


def test_the_first_weights_are_the_released_ones():
    released = json.loads(Path(OLD, "adapter_base.json").read_text())["sha256"]
    first, second = (sha256_of(Path(nano_path(version), "model.safetensors")) for version in (1, 2))
    assert first == released != second


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("saved_by", ["the release", "stock PEFT, in another environment"])
def test_every_loader_gives_an_old_adapter_its_released_logits(expected, loader, saved_by):
    if saved_by != "the release":
        Path(OLD, "adapter_base.json").unlink()
        edit(f"{OLD}/adapter_config.json", base_model_name_or_path="/gone/sprout_hf/assets/sprout-nano")
    found = LOADERS[loader](OLD)(torch.arange(5, 25)[None]).logits[0, -1, :50]
    assert found.tolist() == pytest.approx(expected["logits"][OLD], abs=1e-4)


def test_a_new_adapter_names_its_version_and_its_hash_outweighs_the_name():
    sprout("sft", use_peft=True, output_dir="new", learning_rate=1e-2, max_steps=1)
    assert LoraConfig.from_pretrained("new").base_model_name_or_path == "sprout-nano-v2"
    assert "nano_path(2)" in Path("new/README.md").read_text()
    right = logits_of(PeftModel.from_pretrained(newest(), "new"))
    edit("new/adapter_config.json", base_model_name_or_path="sprout-nano")
    torch.testing.assert_close(logits_of(AutoModelForCausalLM.from_pretrained("new")), right)


@pytest.mark.parametrize("base_model", [None, "sprout-nano"])
def test_an_upload_names_the_first_version(base_model):
    make_portable(Path(OLD), base_model)
    assert LoraConfig.from_pretrained(OLD).base_model_name_or_path == "sprout-nano-v1"


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_paused_run_goes_on_from_the_first_weights(refused, use_peft):
    flags = {"max_steps": 3, "per_device_train_batch_size": 2, "logging_steps": 1, "use_peft": str(use_peft)}
    sprout("sft", model_name_or_path="sprout-nano-v1", output_dir="whole", **flags)
    sprout("sft", model_name_or_path="sprout-nano-v1", output_dir="run", stop_after=1, **flags)
    edit("run/run.json", base_model="sprout-nano", format_version=1, task=None)
    sprout("sft", output_dir="run", resume=True, **flags)
    assert losses("run") == losses("whole")
    sprout("sft", output_dir="second", stop_after=1, **flags)
    assert "base weights" in refused(
        "sft", model_name_or_path="sprout-nano-v1", output_dir="second", resume=True, **flags
    )


@pytest.mark.long
def test_rounds_go_on_from_the_first_weights():
    flags = {"prompts": SAMPLE_STORIES, "eval_prompts": SAMPLE_PROMPTS, "rounds": 1, "num_prompts": 12}
    flags |= {"num_eval_prompts": 2, "max_steps": 1}
    sprout("rounds", model_name_or_path="sprout-nano-v1", output_dir="rounds", **flags)
    weights = sha256_of(Path("rounds/round-1/model/model.safetensors"))
    shutil.rmtree("rounds/round-1")
    sprout("rounds", output_dir="rounds", resume=True, **flags)
    assert sha256_of(Path("rounds/round-1/model/model.safetensors")) == weights


def test_a_client_loads_an_old_state_on_the_first_weights_or_not_at_all():
    service, tokens = ServiceClient(), ModelInput.from_ints(range(5, 25))
    data = [Datum(tokens, {"target_tokens": list(range(6, 26)), "weights": [1.0] * 20})]
    first, second = (service.create_lora_training_client(name, rank=2) for name in ("sprout-nano-v1", "sprout-nano"))
    right, state = first.forward(data, "cross_entropy").result().metrics, first.save_state("old").result().path
    edit(f"{state}/adapter_config.json", base_model_name_or_path="sprout-nano")
    assert second.forward(data, "cross_entropy").result().metrics != pytest.approx(right)
    with pytest.raises(SproutError, match="sprout-nano-v1; open it with create_training_client_from_state"):
        second.load_state(state).result()
    for base in (None, "sprout-nano"):
        client = service.create_training_client_from_state(state, base)
        assert client.forward(data, "cross_entropy").result().metrics == pytest.approx(right)
