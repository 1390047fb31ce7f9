"""Rounds of pairs and DPO. Each round samples from, and trains against, the model of the round before."""

import copy
import json
import logging
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from pathlib import Path

from sprout_hf.assets import NANO_FOLDERS, NEWEST_NANO, nano_path, nano_version
from sprout_hf.data.cases import CASE
from sprout_hf.data.settings import DataOptions
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.prompts import Prompt, read_rows
from sprout_hf.evaluation.suite import Suite, content_hash
from sprout_hf.interop.cards import RUN_FILE
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import load_model, weights_hash
from sprout_hf.options import option
from sprout_hf.outputs import one_writer, require_free
from sprout_hf.rewards.options import RewardOptions
from sprout_hf.runs.settings import DataArguments, ModelArguments
from sprout_hf.runs.stage import train_stage
from sprout_hf.storage import public_name, read_json, write_json
from sprout_hf.stories.format import ask_for_stories
from sprout_hf.stories.pairs import PairOptions, make_pairs, prompt_pool, rewards_for
from sprout_hf.stories.suite import EvaluationOptions, StorySuite
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

ROUNDS_FILE = "rounds.json"
_HASHED_TEXTS = 50_000


@dataclass
class RoundOptions(PairOptions):
    prompts: str | None = option(None, "Prompts, or stories: pairs come from the training split. Required.")
    eval_prompts: str | None = option(None, "Held-out prompts. By default the validation split of --prompts.")
    num_eval_prompts: int = option(200, "How many of them to evaluate on, between rounds.")
    rounds: int = option(3, "How many rounds. A resume may raise it.")
    replay_dataset: str | None = option(None, "Plain text to mix into every step, which holds the base loss.")


def run_rounds(
    model_args: ModelArguments, options: RoundOptions, sampling: Sampling, data_args: DataArguments, args: RecipeConfig
) -> list[list[str]] | None:
    """The table of every round's scores, or None if one paused."""
    if options.prompts is None or options.rounds < 1:
        raise SproutError("rounds need --prompts, and --rounds of at least 1")
    if args.world_size > 1 or args.push_to_hub:
        raise SproutError("rounds run in one process and upload nothing; `sprout push` the round that you keep")
    folder = args.folder
    if not (folder / ROUNDS_FILE).exists():
        require_free(folder)
    elif not args.resume:
        raise SproutError(f"{folder} holds rounds; pass --resume to continue them, or choose another folder")
    else:
        recorded = read_json(folder / ROUNDS_FILE)["settings"]
        model_args = _as_it_began(model_args, recorded["model_name_or_path"])
        options.reader_version = recorded["reader_version"]
    placement = Placement(args.device_name or ("cpu" if args.use_cpu else None), model_args.dtype)  # type: ignore[arg-type]
    pool = prompt_pool(options.prompts, options, args.seed)
    rewards_for(pool, options)  # refused now, if at all
    shared = {field.name: getattr(options, field.name) for field in fields(RewardOptions)}
    evaluation = EvaluationOptions(
        options.eval_prompts or options.prompts,
        num_prompts=options.num_eval_prompts,
        mix_words=options.mix_words,
        columns=options.columns,
        derive_instructions=options.derive_instructions,
        **shared,
    )
    evaluation.reader_version = options.reader_version
    for_stories = ask_for_stories([prompt.instruction for prompt in pool])
    suite = (StorySuite if for_stories else Suite)(evaluation, sampling, placement)
    if not options.eval_prompts and not suite.held_out:
        raise SproutError(f"{options.prompts} has no validation split to evaluate on; pass --eval_prompts")
    _record_settings(folder / ROUNDS_FILE, model_args, options, args, suite, pool)
    with one_writer(folder / ".lock", folder):
        return _run(folder, model_args, options, data_args, args, suite)


def _hash_of(model: str) -> str:
    return weights_hash(load_model(model, device="cpu")[0])


def _as_it_began(model_args: ModelArguments, saved_hash: str) -> ModelArguments:
    """`sprout-nano` may have meant an earlier version then."""
    versions = NANO_FOLDERS if nano_version(model_args.model_name_or_path) == NEWEST_NANO else ()
    same = (name for name in map(nano_path, versions) if _hash_of(name) == saved_hash)
    (model_args := copy.copy(model_args)).model_name_or_path = next(same, model_args.model_name_or_path)
    return model_args


def _record_settings(
    path: Path, model_args: ModelArguments, options: RoundOptions, args: RecipeConfig, suite: Suite, pool: list[Prompt]
) -> None:
    settings = args.result_settings() | asdict(model_args) | asdict(options) | asdict(suite.sampling)
    settings |= suite.report([])["data_sha256"]
    settings["model_name_or_path"] = _hash_of(model_args.model_name_or_path)
    settings |= {key: public_name(settings[key]) for key in ("eval_prompts", "replay_dataset") if settings[key]}
    settings["training prompts"] = content_hash([own.messages for own in pool])
    settings["reward"] = " ".join(options.reward or ()) or None
    if options.named_rewards:
        settings["their columns"] = content_hash([own.case.as_columns()[CASE] for own in pool])
    if options.replay_dataset:
        reading = DataOptions(validation_fraction=0, keep_duplicates=False)
        reading.reader_version = options.reader_version
        texts = read_rows(Corpus([options.replay_dataset], "text", reading, splits=["train"]), "train")
        settings["replay data"] = content_hash([row["text"] for row in islice(texts, _HASHED_TEXTS)])
    del settings["rounds"]
    settings = json.loads(json.dumps(settings))
    if not path.exists():
        write_json(path, {"settings": settings})
        return
    saved = read_json(path)["settings"]
    if changed := [key for key, value in saved.items() if settings.get(key, value) != value]:
        raise SproutError(f"cannot resume {path.parent}: {', '.join(changed)} changed")


def _run(
    folder: Path,
    model_args: ModelArguments,
    options: RoundOptions,
    data_args: DataArguments,
    args: RecipeConfig,
    suite: Suite,
) -> list[list[str]] | None:
    model, results = model_args.model_name_or_path, []
    for number in range(options.rounds + 1):
        home = folder / f"round-{number}"
        trained = home / "model"
        if number and not ((trained / RUN_FILE).exists() and read_json(trained / RUN_FILE)["results"]):
            logger.info("\nRound %d of %d", number, options.rounds)
            if not (home / "pairs").exists():
                given = {field.name: getattr(options, field.name) for field in fields(PairOptions) if field.init}
                (own_options := PairOptions(**given)).reader_version = options.reader_version
                inputs = (model, str(options.prompts), home / "pairs", own_options, suite.sampling, args.seed + number)
                make_pairs(*inputs, placement=suite.placement)
            own = copy.copy(args)
            own.output_dir, own.resume = str(trained), True
            pairs = replace(data_args, dataset_name=str(home / "pairs"), replay_dataset=options.replay_dataset)
            own.seed = args.seed + number  # other replay windows in each round
            (start := copy.copy(model_args)).model_name_or_path = model
            if train_stage(start, pairs, own) is None:
                return None
        model = str(trained) if number else model
        if not (home / "scores.json").exists():
            write_json(home / "scores.json", suite.evaluate(model, f"round {number}" if number else "start"))
        results.append(read_json(home / "scores.json"))
        if reward := results[-1]["scores"]["reward"]:
            logger.info("%s: reward %.2f", results[-1]["name"], reward["value"])
        report = suite.report(results)
        suite.layout.write(report, folder / "report.json")
    return suite.layout.comparison(report)
