"""The commands around the recipes: check, pairs, rounds, demo and chain."""

import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from sprout_hf.assets import NANO, SAMPLE_STORIES
from sprout_hf.cli import main
from sprout_hf.cli.arguments import Parser, config_path, parse_recipe, read_config, tune_process
from sprout_hf.cli.console import command, show
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.sources import SPLITS
from sprout_hf.data.tokenization import Tokens
from sprout_hf.display import format_table, printable
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError, if_out_of_memory
from sprout_hf.evaluation.pairs import PairOptions, RoundOptions, make_pairs, run_rounds
from sprout_hf.evaluation.stories import EvaluationOptions, StorySuite
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.preparation import prepare
from sprout_hf.runs.callbacks import log_run_summary, memory_advice
from sprout_hf.runs.check import Check, Cost, estimate_cost, row_sequences, run_checks, run_grpo_trial, sequence_lengths
from sprout_hf.runs.data import Examples
from sprout_hf.runs.run import METHODS, build_trainer, recipe_settings
from sprout_hf.storage import new_folder_name, public_name, read_json, require_free, sha256_of, write_json
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.grpo import SproutGRPOTrainer
from sprout_hf.training import DataArguments, DPOArguments, ModelArguments

_RECORDS = 12_000  # that `check` samples from each split's files

# The demo
_STORY = {"words": "bird,river,brave", "guide": True, "temperature": 0.5}
_VOICE = "Beep boop"
_HELD_OUT = 0.2
_DRAWS = 16

# The chain
_CHAIN_FILE = "chain.json"
_STAGES = ("pretrain", "drill", "sft", "rounds")
_VALIDATION_FRACTION = 0.04  # of 10,000 stories: 200 to choose on and 200 to report on


@command
def check_command(argv: Sequence[str]) -> None:
    """Check a run before it starts: `sprout check [sft|dpo|orpo|kto|grpo|pretrain]`, then the recipe's arguments."""
    recipe, argv = (argv[0], argv[1:]) if argv and argv[0] in METHODS else ("sft", argv)
    model_args, data_args, args = parse_recipe(f"check {recipe}", check_command.__doc__, argv, *recipe_settings(recipe))
    output_dir, args.report_to, args.push_to_hub = args.output_dir, [], False
    with tempfile.TemporaryDirectory(prefix="sprout-") as args.output_dir:  # the trainer creates its folder
        trainer, examples = build_trainer(model_args, data_args, args, limit=_RECORDS)
    args.output_dir = f"{output_dir} (not written by this check)"
    trainer.check_optimizer()
    log_run_summary(trainer, getattr(model_args, "model_name_or_path", "a new Sprout model"), examples)
    if (share := examples.fraction_read) < 1:
        show(f"Only a sample of about {_RECORDS:,} records, {share:.1%} of the data, was checked.")
    if examples.counts and not any(counts.reasons for counts in examples.counts.values()):
        show("Nothing would be dropped." if share == 1 else "Nothing of that sample would be dropped.")
    with if_out_of_memory(memory_advice(trainer)):
        cost = (
            _check_rollouts(trainer, share)
            if isinstance(trainer, SproutGRPOTrainer)
            else _check_rows(trainer, examples)
        )
    minutes = cost.seconds / 60
    duration = (
        f"{minutes / 60:,.1f} h" if minutes > 120 else f"{minutes:.0f} min" if minutes > 2 else f"{cost.seconds:.0f} s"
    )
    show(
        f"\nEstimate: {cost.steps:,} steps in about {duration}, at {cost.tokens_per_second:,.0f} tokens/s, "
        f"with up to {cost.peak_bytes / 1e9:.1f} GB of memory."
    )


def _check_rows(trainer: SproutTrainer, examples: Examples) -> Cost:
    print(f"\nAn example, with its trained tokens {_mark('marked')}:\n")  # noqa: T201
    for sequence in row_sequences(trainer, trainer.train_dataset[0]):
        print(_highlight(trainer.processing_class, sequence), end="\n\n")  # noqa: T201
    show(f"Tokens in a row:\n{_histogram(sequence_lengths(trainer, trainer.train_dataset).flatten())}\n")
    _report(run_checks(trainer, examples))
    return estimate_cost(trainer, examples.fraction_read)


def _check_rollouts(trainer: SproutGRPOTrainer, fraction_read: float) -> Cost:
    trial = run_grpo_trial(trainer, fraction_read)
    group = max(trial.groups, key=lambda group: (not group.tied, len(group.scored)))
    show(f"\nA prompt:\n\n{group.prompt if isinstance(group.prompt, str) else group.prompt[-1]['content']}\n")
    for name, (reward, text) in zip(("best", "worst"), group.scored[:1] + group.scored[-1:], strict=False):
        show(f"Its {name} completion, with a reward of {reward:.3g}:\n\n{text}\n")
    _report(trial.checks)
    return trial.cost


def _report(checks: Sequence[Check]) -> None:
    for check in checks:
        show(f"FAILED  {check.name}: {check.problem}" if check.problem else f"ok      {check.name}")
    if any(check.problem for check in checks):
        sys.exit(1)


def _mark(text: str) -> str:
    return f"\033[32m{text}\033[0m" if sys.stdout.isatty() else f"[[{text}]]"


def _highlight(tokenizer: PreTrainedTokenizerBase, sequence: Tokens) -> str:
    runs = groupby(zip(sequence.ids.tolist(), sequence.weights != 0, strict=True), key=lambda pair: pair[1])
    pieces = [(trained, printable(str(tokenizer.decode([token for token, _ in run])))) for trained, run in runs]
    return "".join(_mark(text) if trained else text for trained, text in pieces)


def _histogram(lengths: np.ndarray) -> str:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // 8 + 1
    counts = np.bincount((lengths - low) // width)
    return "\n".join(
        f"{low + index * width:>6}-{min(high, low + (index + 1) * width - 1):<6}{count:>8,} "
        + "#" * int(np.ceil(40 * count / counts.max()))
        for index, count in enumerate(counts)
    )


@command
def pairs_command(argv: Sequence[str]) -> None:
    """Sample several answers for each prompt, score them, and write the best against the worst as preference data."""
    parser = Parser("pairs", pairs_command.__doc__, PairOptions, Sampling, DeviceOptions)
    parser.add_argument("model", nargs="?", default=NANO, help="A model or an adapter.")
    parser.add_argument("--prompts", required=True, help="A file or folder of prompts, or of stories.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the prompts and the samples.")
    parser.add_argument("--overwrite", action="store_true", help="Replace DIR, once the new one is complete.")
    options, sampling, device_options, args = parser.parse(argv)
    tune_process()
    counts = make_pairs(
        args.model, args.prompts, args.out, options, sampling, args.seed, args.overwrite, device_options
    )
    kind = "guided" if options.guide else "unaided"
    show(
        f"Wrote {counts['pairs']} pairs to {args.out}. The {kind} answers' mean reward was {counts['mean_reward']:.2f}."
    )
    if counts["skipped"]:
        show(f"Skipped {counts['skipped']} prompts whose answers were tied or never ended.")


@dataclass(frozen=True)
class _Sampling(Sampling):
    inapplicable: ClassVar[tuple[str, ...]] = ("batch_size",)  # users would take it for the training batch size


@command
def rounds_command(argv: Sequence[str]) -> None:
    """Run several rounds of pairs and DPO, with an evaluation between them. It takes the DPO recipe's settings."""
    classes = (ModelArguments, RoundOptions, _Sampling, DPOArguments)
    model_args, options, sampling, args = parse_recipe("rounds", rounds_command.__doc__, argv, *classes)
    if scores := run_rounds(model_args, options, sampling, DataArguments(), args):
        show(f"\n{format_table(scores)}\n")
        show(f"The last model is {args.folder / f'round-{options.rounds}' / 'model'}")
        show(f"The report is {args.folder / 'report.html'}")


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
    """Teach sprout-nano a new narrator with LoRA, align it with DPO, and measure the change. It needs no network."""
    parser = Parser("demo", demo_command.__doc__, DeviceOptions)
    parser.add_argument("--output_dir", type=Path, metavar="DIR", help="By default a new folder under runs/.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of every step.")
    device_options, args = parser.parse(argv)
    step = partial(steps_on_device(device_options), seed=args.seed)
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
    suite = StorySuite(
        EvaluationOptions(str(held_out), num_prompts=4 * _DRAWS, seed=args.seed), Sampling(), device_options
    )
    stages = {"before": NANO, "after SFT": str(tuned), "after DPO": str(aligned)}
    report = suite.report([suite.evaluate(model, label) for label, model in stages.items()])
    page = suite.layout.write(report, folder / "report.json")
    header, *rows = suite.layout.comparison(report)
    voiced = [[sample["story"].startswith(_VOICE) for sample in model["samples"]] for model in report["models"]]
    voice = [f'opens with "{_VOICE}"', *(f"{sum(opens) / len(opens):.0%}" for opens in voiced)]
    show(f"\n{format_table([header, voice, *rows])}\n\nBrackets are 95% intervals. The losses are on Pip's stories.")

    step("6/6 The same prompt, after", "generate", aligned, **_STORY)
    show(f"\nThe report, with every story: {page}")
    show(f"Next, try your own words:     sprout generate {aligned} --guide --words moon,cake,shy")


def _split_sample(folder: Path) -> None:
    """Write a folder for each split, with several instructions for each story and no story in both."""
    sample = Corpus([str(SAMPLE_STORIES)], "text", DataOptions(validation_fraction=_HELD_OUT))
    options = DataOptions(derive_instructions=True, draws=_DRAWS, validation_fraction=0)
    for split in SPLITS:
        prepare(Corpus.of(list(sample.rows(split)), "any", options), folder / split)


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
    sources = [source for split in Corpus([corpus], "text").sources.values() for source in split]
    record = {"corpus": public_name(corpus), "sha256": sha256_of(*(source.path for source in sources if source.path))}
    if not (folder / _CHAIN_FILE).exists():
        require_free(folder)
        write_json(folder / _CHAIN_FILE, record)
    elif read_json(folder / _CHAIN_FILE).get("sha256") != record["sha256"]:
        raise SproutError(f"{folder} holds a chain on other stories; choose another --output_dir")
