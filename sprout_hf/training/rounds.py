"""`sprout rounds`: alternate making preference pairs and training on them."""

import copy
import json
import logging
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from sprout_hf.assets import NANO_FOLDERS, NEWEST_NANO, nano_path, nano_version
from sprout_hf.data.opening import open_data
from sprout_hf.data.settings import READER_VERSION
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import DeviceOptions, load_model, weights_hash
from sprout_hf.loading.names import RUN_FILE
from sprout_hf.runs.models import ModelArguments
from sprout_hf.runs.start import are_older
from sprout_hf.storage import Json, public_name, read_json, write_json
from sprout_hf.stories.evaluation import EvaluationOptions, StorySuite
from sprout_hf.stories.instructions import mostly_ask_for_stories
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.reading import read_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.evaluation.suite import Suite, content_hash
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tokenization.rows import EXAMPLE_COLUMN
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.trainers.rewards import RewardOptions
from sprout_hf.training.assembly import run_recipe
from sprout_hf.training.data_arguments import DataArguments
from sprout_hf.training.pairs import PairOptions, make_pairs, prompt_pool, rewards_for
from sprout_hf.utils.options import option, values_of
from sprout_hf.utils.outputs import one_writer, require_free

logger = logging.getLogger(__name__)


ROUNDS_FILE = "rounds.json"
_HASHED_TEXTS = 50_000  # this many replay texts are hashed, so that a resume notices changed data
_EVALUATION_HASHES = ("prompts", "stories")
_TRAINING_HASHES = ("training prompts", "their columns", "replay data")


@dataclass
class RoundOptions(PairOptions):
    prompts: str | None = option(None, "Prompts, or stories: pairs come from the training split. Required.")
    eval_prompts: str | None = option(None, "Held-out prompts. By default the validation split of --prompts.")
    num_eval_prompts: int = option(200, "How many of them to evaluate on, between rounds.")
    rounds: int = option(3, "How many rounds. A resume may raise it.")
    replay_dataset: str | None = option(None, "Plain text to mix into every step, so that the base loss stays low.")


def run_rounds(
    model_args: ModelArguments, options: RoundOptions, sampling: Sampling, data_args: DataArguments, args: RecipeConfig
) -> list[list[str]] | None:
    """Run or resume the rounds, and return the table of their scores, or None if training paused."""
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
        model_args = _with_recorded_nano(model_args, recorded["model_name_or_path"])
        penalty = sampling.repetition_penalty or recorded.get("repetition_penalty", 1)
        sampling = replace(sampling, repetition_penalty=penalty)
    model_args.pin("dtype")  # every round, and every resume, then samples and trains in one precision
    device_options = DeviceOptions(args.device_name or ("cpu" if args.use_cpu else None), model_args.dtype)  # type: ignore[arg-type]
    pool = prompt_pool(options.prompts, options, args.seed)
    rewards_for(pool, options)  # fail early if the rewards cannot be used
    evaluation = EvaluationOptions(
        options.eval_prompts or options.prompts,
        num_prompts=options.num_eval_prompts,
        mix_words=options.mix_words,
        columns=options.columns,
        derive_instructions=options.derive_instructions,
        **values_of(options, RewardOptions),
    )
    for_stories = mostly_ask_for_stories([prompt.instruction for prompt in pool])
    suite = (StorySuite if for_stories else Suite)(evaluation, sampling, device_options)
    if not options.eval_prompts and not suite.held_out:
        raise SproutError(f"{options.prompts} has no validation split to evaluate on; pass --eval_prompts")
    _record_settings(folder / ROUNDS_FILE, model_args, options, args, suite, pool)
    with one_writer(folder / ".lock", folder):
        return _run(folder, model_args, options, data_args, args, suite)


def _hash_of(model: str) -> str:
    return weights_hash(load_model(model, device="cpu")[0])


def _with_recorded_nano(model_args: ModelArguments, saved_hash: str) -> ModelArguments:
    """Resolve `sprout-nano` to the version that the rounds began with, which may not be the newest."""
    versions = NANO_FOLDERS if nano_version(model_args.model_name_or_path) == NEWEST_NANO else ()
    matches = (name for name in map(nano_path, versions) if _hash_of(name) == saved_hash)
    model_args = copy.copy(model_args)
    model_args.model_name_or_path = next(matches, model_args.model_name_or_path)
    return model_args


def _record_settings(
    path: Path, model_args: ModelArguments, options: RoundOptions, args: RecipeConfig, suite: Suite, pool: list[Prompt]
) -> None:
    """Write the settings that decide the results to `path`, or on a resume check that none has changed."""
    settings = args.result_settings() | asdict(model_args) | asdict(options) | asdict(suite.sampling)
    settings |= suite.data_hashes()
    settings["model_name_or_path"] = _hash_of(model_args.model_name_or_path)
    settings |= {key: public_name(settings[key]) for key in ("eval_prompts", "replay_dataset") if settings[key]}
    settings["training prompts"] = content_hash([prompt.messages for prompt in pool])
    settings["reward"] = " ".join(options.reward or ()) or None
    if options.named_rewards:
        settings["their columns"] = content_hash([prompt.example.as_columns()[EXAMPLE_COLUMN] for prompt in pool])
    if options.replay_dataset:
        reading = DataOptions(validation_fraction=0, keep_duplicates=False)
        replay = open_data([options.replay_dataset], "text", reading, splits=["train"])
        texts = read_rows(replay, StatedTask(reading), "train")
        settings["replay data"] = content_hash([row["text"] for row in islice(texts, _HASHED_TEXTS)])
    del settings["rounds"]
    settings["reader_version"] = READER_VERSION
    settings = json.loads(json.dumps(settings))
    if not path.exists():
        write_json(path, {"settings": settings})
        return
    saved = read_json(path)["settings"]
    changed = [key for key, value in saved.items() if settings.get(key, value) != value]
    names = [options.prompts, options.eval_prompts, options.replay_dataset]
    # Under another release's rules for reading, files that are older than the rounds may give other rows.
    may_differ = ["reader_version"]
    if "reader_version" in changed and are_older([Path(name).expanduser() for name in names if name], path.parent):
        may_differ += [*_EVALUATION_HASHES, *_TRAINING_HASHES]
    refused = [key for key in changed if key not in may_differ]
    if refused:
        raise SproutError(
            f"cannot resume {path.parent}: {', '.join(refused)} changed; "
            "use the earlier settings, or a new --output_dir"
        )
    if changed:
        with one_writer(path.parent / ".lock", path.parent):
            _take_todays_rows(path, settings, changed)


def _take_todays_rows(path: Path, settings: Json, changed: list[str]) -> None:
    """Record today's hashes. Rounds that were scored on other prompts are scored again, so that all can be compared."""
    if changed != ["reader_version"]:
        logger.warning("Note: These rounds began under an earlier release, and their data now gives other rows.")
    if set(changed) & set(_EVALUATION_HASHES):
        for scores in path.parent.glob("round-*/scores.json"):
            scores.replace(scores.with_name("earlier-scores.json"))
    write_json(path, {"settings": settings})


def _run(
    folder: Path,
    model_args: ModelArguments,
    options: RoundOptions,
    data_args: DataArguments,
    args: RecipeConfig,
    suite: Suite,
) -> list[list[str]] | None:
    """Make pairs, train and evaluate in each round, skipping what is on disk. Round 0 only evaluates."""
    model, results = model_args.model_name_or_path, []
    for number in range(options.rounds + 1):
        round_dir = folder / f"round-{number}"
        trained, pairs, scores_file = round_dir / "model", round_dir / "pairs", round_dir / "scores.json"
        if number and not ((trained / RUN_FILE).exists() and read_json(trained / RUN_FILE)["results"]):
            logger.info("\nRound %d of %d", number, options.rounds)
            seed = args.seed + number  # each round draws other prompts and replay windows
            if not pairs.exists():
                pair_options = PairOptions(**values_of(options, PairOptions))
                inputs = (model, str(options.prompts), pairs, pair_options, suite.sampling, seed)
                make_pairs(*inputs, device_options=suite.device_options)
            round_model, round_args = copy.copy(model_args), copy.copy(args)
            round_model.model_name_or_path = model
            round_args.output_dir, round_args.resume, round_args.seed = str(trained), True, seed
            round_data = replace(data_args, dataset_name=str(pairs), replay_dataset=options.replay_dataset)
            if run_recipe(round_model, round_data, round_args) is None:
                return None
        model = str(trained) if number else model
        if not scores_file.exists():
            write_json(scores_file, suite.evaluate(model, f"round {number}" if number else "start"))
        results.append(read_json(scores_file))
        reward = results[-1]["scores"]["reward"]
        if reward:
            logger.info("%s: reward %.2f", results[-1]["name"], reward["value"])
        report = suite.report(results)
        suite.layout.write(report, folder / "report.json")
    return suite.layout.comparison(report)
