"""Teach sprout-nano a new narrator with LoRA, align it with DPO, and measure the change. It needs no network."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sprout_hf.assets import NANO, SAMPLE_STORIES
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.steps import heading, placed_steps
from sprout_hf.data.builder import prepare
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.devices import Placement
from sprout_hf.markdown import format_table
from sprout_hf.outputs import require_free
from sprout_hf.storage import new_folder_name
from sprout_hf.stories.suite import EvaluationOptions, StorySuite

_STORY = {"words": "bird,river,brave", "guide": True, "temperature": 0.5}
_VOICE = "Beep boop"
_HELD_OUT = 0.2
_DRAWS = 16


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("demo", __doc__, Placement)
    parser.add_argument("--output_dir", type=Path, metavar="DIR", help="By default a new folder under runs/.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of every step.")
    placement, args = parser.parse(argv)
    step = partial(placed_steps(placement), seed=args.seed)
    folder = args.output_dir or Path("runs", new_folder_name("demo"))
    require_free(folder)
    train, held_out = folder / "train", folder / "validation"
    tuned, pairs, aligned = folder / "sft", folder / "pairs", folder / "dpo"

    show(f"{NANO} will learn from a few model-written stories, all told by Pip, a garden robot.")
    step("1/6 A story, before, guided to use three words", "generate", NANO, **_STORY)
    _split_sample(folder)
    step("2/6 Fine-tune with LoRA, for Pip's voice", "sft", config="demo/sft", dataset_name=train, output_dir=tuned)
    step("3/6 Rank its own stories", "pairs", tuned, config="demo/pairs", prompts=train, out=pairs)
    step(
        "4/6 DPO, for a higher reward",
        "dpo",
        config="demo/dpo",
        model_name_or_path=tuned,
        dataset_name=pairs,
        output_dir=aligned,
    )

    heading("5/6 Before and after, unaided, on prompts from stories that were held out")
    suite = StorySuite(EvaluationOptions(str(held_out), num_prompts=4 * _DRAWS, seed=args.seed), Sampling(), placement)
    stages = {"before": NANO, "after SFT": str(tuned), "after DPO": str(aligned)}
    report = suite.report([suite.evaluate(model, label) for label, model in stages.items()])
    page = suite.layout.write(report, folder / "report.json")
    header, *rows = suite.layout.comparison(report)
    voiced = [[sample["story"].startswith(_VOICE) for sample in model["samples"]] for model in report["models"]]
    voice = [f'opens with "{_VOICE}"', *(f"{sum(found) / len(found):.0%}" for found in voiced)]
    show(f"\n{format_table([header, voice, *rows])}\n\nBrackets are 95% intervals. The losses are on Pip's stories.")

    step("6/6 The same prompt, after", "generate", aligned, **_STORY)
    show(f"\nThe report, with every story: {page}")
    show(f"Next, try your own words:     sprout generate {aligned} --guide --words moon,cake,shy")


def _split_sample(folder: Path) -> None:
    """Several instructions for each story, in a folder for each split, with no story in both."""
    sample = Corpus([str(SAMPLE_STORIES)], "text", DataOptions(validation_fraction=_HELD_OUT))
    options = DataOptions(derive_instructions=True, draws=_DRAWS, validation_fraction=0)
    for split in SPLITS:
        prepare(Corpus.of(list(sample.rows(split)), "any", options), folder / split)
