import json
import re
from pathlib import Path

import pytest
import yaml
from helpers import STORIES, same_weights, sprout

from sprout_hf.assets import SAMPLE_STORIES
from sprout_hf.cli.arguments import read_config

SMALL = {
    "pretrain": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 600, "max_steps": 3},
    "drill": {"max_steps": 3, "per_device_train_batch_size": 8},
    "sft": {"max_steps": 80, "per_device_train_batch_size": 2, "learning_rate": 1e-2},
    "rounds": {"rounds": 1, "num_prompts": 6, "num_samples": 4, "num_eval_prompts": 2},
}


@pytest.mark.long
def test_the_chain_runs_its_configs_and_continues_after_a_stop(refused):
    Path("small").mkdir()
    for stage, smaller in SMALL.items():
        Path(f"small/{stage}.yaml").write_text(yaml.safe_dump(read_config(f"sprout-nano/{stage}") | smaller))
    Path("stories.txt").write_text("<|endoftext|>".join(f"{story} Day {n}." for n in range(2) for story in STORIES))
    sprout("chain", "stories.txt", output_dir="out", configs="small")
    first = Path("out/model").rename("first")
    Path("out/rounds").rename("old-rounds")
    trained = Path("out/sft/model.safetensors").stat().st_mtime_ns

    sprout("chain", "stories.txt", output_dir="out", configs="small")
    assert same_weights(first, "out/model") and Path("out/sft/model.safetensors").stat().st_mtime_ns == trained
    assert len(json.loads(Path("out/report.json").read_text())["models"]) == 4
    assert "other stories" in refused("chain", SAMPLE_STORIES, output_dir="out", configs="small")


@pytest.mark.long
def test_the_demo_shows_a_change_that_it_measured(capsys):
    sprout("demo", output_dir="demo")
    shown = capsys.readouterr().out
    before, _, after = json.loads(Path("demo/report.json").read_text())["models"]
    shares = [
        sum(s["story"].startswith("Beep boop") for s in m["samples"]) / len(m["samples"]) for m in (before, after)
    ]
    assert shares[0] < 0.05 and shares[1] > 0.8
    assert re.search(rf'opens with "Beep boop" +{shares[0]:.0%} +\d+% +{shares[1]:.0%}\n', shown)
    assert after["scores"]["instruction_loss"] < before["scores"]["instruction_loss"]
    assert json.loads(Path("demo/sft/run.json").read_text())["device"] in shown
    score = json.loads(Path("demo/labels/run.json").read_text())["results"]["held_out"]["score"]["value"]
    assert score > 0.7 and f"accuracy {score:.0%}" in shown and re.search(r"sentence +before +after +expected", shown)
    assert Path("demo/report.html").is_file() and "demo/report.html" in shown
