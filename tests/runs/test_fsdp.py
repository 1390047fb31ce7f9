"""Real FSDP2 over two gloo ranks. As a script, this file is one of the ranks."""

import json
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from helpers import losses, on_two_ranks, sprout, uneven_pairs, write_jsonl
from transformers import AutoModelForCausalLM

from sprout_hf.trainers.base import SproutTrainer

RUNS = {"sft": ("sft", {}), "dpo": ("dpo", {}), "dpo-lora": ("dpo", {"use_peft": True})}
# SGD, since Adam would magnify rounding, and with few tokens at once, so that a rank has several micro-batches.
FLAGS = {"dataset_name": "pairs.jsonl", "validation_fraction": 0.25, "max_steps": 4, "resume": True, "use_cpu": True}
FLAGS |= {"optim": "sgd", "learning_rate": 0.05, "micro_batch_tokens": 100}


def shard_on_the_cpu():
    """accelerate would choose DDP there."""
    choose = AcceleratorState.__init__

    def choose_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        choose(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = choose_fsdp


def rank(model):
    shard_on_the_cpu()
    step = SproutTrainer.training_step

    def sharded_step(trainer, model, *args):
        assert any(isinstance(own, torch.distributed.tensor.DTensor) for own in model.parameters())
        return step(trainer, model, *args)

    SproutTrainer.training_step = sharded_step
    config = {"version": 2, "state_dict_type": "FULL_STATE_DICT", "reshard_after_forward": True}
    shared = FLAGS | {"model_name_or_path": model, "per_device_train_batch_size": 3}
    shared |= {"fsdp": True, "fsdp_config": json.dumps(config)}
    for name, (recipe, more) in RUNS.items():
        sprout(recipe, output_dir=f"{name}-sharded", **shared | more)
        adam = shared | more | {"optim": "adamw_torch", "learning_rate": 0.01}
        sprout(recipe, output_dir=f"{name}-whole", **adam)
        for stop in ({"stop_after": 1}, {}):
            sprout(recipe, output_dir=f"{name}-paused", **adam | stop)
        if torch.distributed.get_rank() == 0:  # as a kill during the final save leaves it
            next(Path(f"{name}-paused").glob("*model.safetensors")).unlink()
        sprout(recipe, output_dir=f"{name}-paused", **adam)


def loaded(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@pytest.mark.long
def test_sft_and_dpo_train_save_and_resume(tiny):
    write_jsonl("pairs.jsonl", uneven_pairs(16))
    on_two_ranks(__file__, tiny)
    for name, (recipe, more) in RUNS.items():
        sprout(recipe, output_dir=name, model_name_or_path=tiny, per_device_train_batch_size=6, **FLAGS | more)
        torch.testing.assert_close(loaded(f"{name}-sharded"), loaded(name), atol=1e-4, rtol=0)
        assert losses(f"{name}-sharded") == [pytest.approx(line, abs=2e-3) for line in losses(name)]
        torch.testing.assert_close(loaded(f"{name}-paused"), loaded(f"{name}-whole"), atol=0, rtol=0)
        assert losses(f"{name}-whole") == losses(f"{name}-paused")
    for file in ("config.json", "modeling_sprout.py"):  # which is what loads it without the package
        assert Path("sft-sharded", file).read_text() == Path("sft", file).read_text()


if __name__ == "__main__":
    rank(sys.argv[1])
