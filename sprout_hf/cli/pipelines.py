"""The commands that run several others in turn: demo and chain."""

import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from sprout_hf.assets import NANO, SAMPLE_PLACES, SAMPLE_STORIES
from sprout_hf.cli import main
from sprout_hf.cli.arguments import Parser, config_path, read_config
from sprout_hf.cli.console import command, show
from sprout_hf.data.opening import open_data
from sprout_hf.data.sources import memory_source
from sprout_hf.data.splitting import split_rows
from sprout_hf.data.transforms import transform_rows
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.prediction import predict
from sprout_hf.storage import new_folder_name, public_name, read_json, sha256_of, write_json
from sprout_hf.stories.evaluation import EvaluationOptions, StorySuite
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.runs.held_out import VALIDATION_FILE
from sprout_hf.tokenization.account import SPLITS
from sprout_hf.training.preparation import write_prepared
from sprout_hf.utils.display import format_table
from sprout_hf.utils.outputs import require_free

# The demo
_STORY = {"words": "bird,river,brave", "guide": True, "temperature": 0.5}
_VOICE = "Beep boop"
_HELD_OUT = 0.2
_DRAWS = 16
_HELD_OUT_PROMPTS = 96
_SHOWN_ROWS = 5

# The chain
_CHAIN_FILE = "chain.json"
_STAGES = ("pretrain", "drill", "sft", "rounds")
_VALIDATION_FRACTION = 0.04  # of 10,000 stories: 200 to choose on and 200 to report on


def heading(title: str) -> None:
    show(f"\n== {title}")


def run_step(title: str, *words: object, **flags: object) -> None:
    """Show a command as the user would type it, and run it. A flag whose value is True is passed bare."""
    argv = [str(word) for word in words]
    for flag, value in flags.items():
        argv += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    heading(title)
    show(f"$ sprout {shlex.join(argv)}")
    main(argv)


def steps_on_device(device_options: DeviceOptions) -> Callable[..., None]:
    """Return a `run_step` that also passes the device flags."""
    return partial(run_step, **{name: value for name, value in vars(device_options).items() if value})


@command
def demo_command(argv: Sequence[str]) -> None:
    """Teach sprout-nano to label sentences, and then a new narrator with LoRA and DPO. It needs no network."""
    parser = Parser("demo", demo_command.__doc__, DeviceOptions)
    parser.add_argument("--output_dir", type=Path, metavar="DIR", help="By default a new folder under runs/.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of every step.")
    device_options, args = parser.parse(argv)
    step = partial(steps_on_device(device_options), seed=args.seed)
    folder = args.output_dir or Path("runs", new_folder_name("demo"))
    require_free(folder)
    train, held_out = folder / "train", folder / "validation"
    tuned, pairs, aligned = folder / "sft", folder / "pairs", folder / "dpo"

    show(f"{NANO} is a story model of 3M parameters. First it learns to say where a sentence happens.")
    labeller = folder / "labels"
    step(
        "1/8 Fine-tune on a table of labels",
        "sft",
        config="demo/sft-labels",
        dataset_name=SAMPLE_PLACES,
        output_dir=labeller,
    )
    heading("2/8 Held-out sentences, before and after")
    show(_before_and_after(labeller, device_options))

    show("\nNext it learns from a few model-written stories, all told by Pip, a garden robot.")
    step("3/8 A story, before, guided to use three words", "generate", NANO, **_STORY)
    _split_sample(folder)
    step("4/8 Fine-tune with LoRA, for Pip's voice", "sft", config="demo/sft", dataset_name=train, output_dir=tuned)
    step("5/8 Rank its own stories", "pairs", tuned, config="demo/pairs", prompts=train, out=pairs)
    step(
        "6/8 DPO, for a higher reward",
        "dpo",
        config="demo/dpo",
        model_name_or_path=tuned,
        dataset_name=pairs,
        output_dir=aligned,
    )

    heading("7/8 Before and after, unaided, on prompts from stories that were held out")
    suite = StorySuite(
        EvaluationOptions(str(held_out), num_prompts=_HELD_OUT_PROMPTS, seed=args.seed), Sampling(), device_options
    )
    stages = {"before": NANO, "after SFT": str(tuned), "after DPO": str(aligned)}
    report = suite.report([suite.evaluate(model, label) for label, model in stages.items()])
    page = suite.layout.write(report, folder / "report.json")
    header, *rows = suite.layout.comparison(report)
    voiced = [[sample["story"].startswith(_VOICE) for sample in model["samples"]] for model in report["models"]]
    voice = [f'opens with "{_VOICE}"', *(f"{sum(opens) / len(opens):.0%}" for opens in voiced)]
    show(f"\n{format_table([header, voice, *rows])}\n\nBrackets are 95% intervals. The losses are on Pip's stories.")

    step("8/8 The same prompt, after", "generate", aligned, **_STORY)
    show(f"\nThe report, with every story: {page}")
    show(f"Next, try your own words:     sprout generate {aligned} --guide --words moon,cake,shy")
    show(f"Or put it in a web page:      sprout export {aligned} {folder / 'site'} --format web")


def _before_and_after(labeller: Path, device_options: DeviceOptions) -> str:
    """Return a table of a few held-out sentences, with the answers of sprout-nano and of the trained model."""
    rows = list(map(json.loads, (labeller / VALIDATION_FILE).read_bytes().splitlines()[:_SHOWN_ROWS]))
    sentences, places = ([row[side][-1]["content"] for row in rows] for side in ("prompt", "completion"))
    before, after = (
        predict(model, sentences, progress=False, max_new_tokens=8, **vars(device_options))["prediction"]
        for model in (NANO, labeller)
    )
    cut_off = (f"{' '.join(text.split())}..." for text in before)
    return format_table(
        [["sentence", "before", "after", "expected"], *zip(sentences, cut_off, after, places, strict=True)]
    )


def _split_sample(folder: Path) -> None:
    """Write a folder for each split, with several instructions for each story and no story in both."""
    sample = open_data([str(SAMPLE_STORIES)], "text", DataOptions(validation_fraction=_HELD_OUT))
    options = DataOptions(derive_instructions=True, draws=_DRAWS, validation_fraction=0)
    for split in SPLITS:
        stories = [item.row for item in transform_rows(sample, split_rows(sample, [split]))]
        write_prepared(open_data([memory_source(stories)], "any", options), options, folder / split)


@command
def chain_command(argv: Sequence[str]) -> None:
    """Train a model like sprout-nano-v1 on a corpus of stories. Run the same line again to continue after a stop."""
    parser = Parser("chain", chain_command.__doc__, DeviceOptions)
    parser.add_argument("corpus", help="A file, folder or Hub dataset of stories.")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="Each stage gets a folder in it.")
    parser.add_argument("--configs", default=NANO, metavar="DIR", help=f"Holds {'.yaml, '.join(_STAGES)}.yaml.")
    device_options, args = parser.parse(argv)
    step = steps_on_device(device_options)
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
    sources = open_data([corpus], "text", DataOptions()).sources.all
    record = {"corpus": public_name(corpus), "sha256": sha256_of(*(source.path for source in sources if source.path))}
    if not (folder / _CHAIN_FILE).exists():
        require_free(folder)
        write_json(folder / _CHAIN_FILE, record)
    elif read_json(folder / _CHAIN_FILE).get("sha256") != record["sha256"]:
        raise SproutError(f"{folder} holds a chain on other stories; choose another --output_dir")
