"""Train a model like sprout-nano-v1 on a corpus of stories. Run the same line again to continue after a stop."""

from collections.abc import Sequence
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser, config_path, read_config
from sprout_hf.cli.console import command
from sprout_hf.cli.steps import placed_steps, run_step
from sprout_hf.data.splits import Corpus
from sprout_hf.errors import SproutError
from sprout_hf.loading.devices import Placement
from sprout_hf.outputs import require_free
from sprout_hf.storage import public_name, read_json, sha256_of, write_json

_CHAIN_FILE = "chain.json"
_STAGES = ("pretrain", "drill", "sft", "rounds")
_VALIDATION_FRACTION = 0.04  # of 10,000 stories: 200 to choose on and 200 to report on


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("chain", __doc__, Placement)
    parser.add_argument("corpus", help="A file, folder or Hub dataset of stories.")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="Each stage gets a folder in it.")
    parser.add_argument("--configs", default=NANO, metavar="DIR", help=f"Holds {'.yaml, '.join(_STAGES)}.yaml.")
    placement, args = parser.parse(argv)
    step = placed_steps(placement)
    configs = {stage: f"{args.configs}/{stage}.yaml" for stage in _STAGES}
    for config in configs.values():
        config_path(config)  # a missing one should not wait for the stages before it
    folder, data = args.output_dir, args.output_dir / "stories"
    _claim(folder, args.corpus)

    if not data.exists():
        split = {"derive_instructions": "false", "validation_fraction": _VALIDATION_FRACTION}
        run_step("Split the stories", "prepare", args.corpus, out=data, **split)
    trained = {stage: folder / stage for stage in _STAGES}
    shared = {stage: {"config": configs[stage], "output_dir": trained[stage], "resume": True} for stage in _STAGES}
    step("Pretrain", "pretrain", **shared["pretrain"], dataset_name=data)
    step("Drill", "sft", **shared["drill"], model_name_or_path=trained["pretrain"], dataset_name=data)
    replay, prompts = {"replay_dataset": data}, {"prompts": data, "derive_instructions": True}
    step("Fine-tune", "sft", **shared["sft"], model_name_or_path=trained["drill"], dataset_name=data, **replay)
    step("Align", "rounds", **shared["rounds"], model_name_or_path=trained["sft"], **prompts, **replay)
    last = trained["rounds"] / f"round-{read_config(configs['rounds']).get('rounds', 3)}" / "model"
    if not (folder / "model").exists():
        run_step("Export", "export", last, folder / "model", half=True)
    models = (trained["pretrain"], trained["drill"], trained["sft"], folder / "model")
    step("Evaluate", "evaluate", *models, **prompts, half="second", mix_words=True, out=folder / "report.json")


def _claim(folder: Path, corpus: str) -> None:
    """Refuse a folder that holds something else, or a chain on other stories."""
    sources = [source for split in Corpus([corpus], "text").sources.values() for source in split]
    record = {"corpus": public_name(corpus), "sha256": sha256_of(*(source.path for source in sources if source.path))}
    if not (folder / _CHAIN_FILE).exists():
        require_free(folder)
        write_json(folder / _CHAIN_FILE, record)
    elif read_json(folder / _CHAIN_FILE).get("sha256") != record["sha256"]:
        raise SproutError(f"{folder} holds a chain on other stories; choose another --output_dir")
