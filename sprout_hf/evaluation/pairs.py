"""Make preference pairs from a model's best and worst answers, and run rounds that alternate such pairs with DPO."""

import copy
import json
import logging
import random
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from sprout_hf.assets import NANO_FOLDERS, NEWEST_NANO, nano_path, nano_version
from sprout_hf.data.arrow import StagedRows
from sprout_hf.data.corpus import Corpus
from sprout_hf.data.formats import message
from sprout_hf.data.holdout import seeded_sample
from sprout_hf.data.records import EXAMPLE_COLUMN, Row, UnusableRecord
from sprout_hf.data.settings import READER_VERSION, DataOptions
from sprout_hf.data.sources import STATS_FILE
from sprout_hf.data.stories import mostly_ask_for_stories
from sprout_hf.data.tokenization import RowTokenizer
from sprout_hf.display import code, markdown_table
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.stories import DERIVE_HELP, EvaluationOptions, StorySuite, guided, mix_words
from sprout_hf.evaluation.suite import Suite, content_hash
from sprout_hf.inference.prompts import (
    GUIDE_HELP,
    Answer,
    Prompt,
    as_attempt,
    as_prompt,
    fitting,
    read_rows,
    sample_answers,
)
from sprout_hf.loading.models import DeviceOptions, context_length, load_model, load_on_device, weights_hash
from sprout_hf.loading.tasks import RUN_FILE, load_task
from sprout_hf.options import option, values_of
from sprout_hf.preparation import write_card, write_splits
from sprout_hf.rewards import RewardOptions, Rewards
from sprout_hf.runs.data import DataArguments
from sprout_hf.runs.models import ModelArguments
from sprout_hf.runs.run import run_recipe
from sprout_hf.storage import one_writer, public_name, read_json, replaceable_folder, require_free, write_json
from sprout_hf.trainers.configs import RecipeConfig

logger = logging.getLogger(__name__)

ROUNDS_FILE = "rounds.json"
_PROMPT_POOL = 50_000  # the prompts of a round are drawn from a sample of this many
_HASHED_TEXTS = 50_000  # this many replay texts are hashed, so that a resume notices changed data


def best_against_worst(prompt: Prompt, scored: list[tuple[float, Answer]], row_tokenizer: RowTokenizer) -> Row | None:
    """Return a preference row of the best and the worst usable answer, or None if they tie or are the same text."""
    usable = [(value, answer) for value, answer in scored if _trainable(prompt, answer, row_tokenizer)]
    # Training closes every answer with a stop token, so a chosen answer must have had one.
    choosable = [(value, answer) for value, answer in usable if answer.ended]
    # Rejecting an answer that stopped at another token would penalise the right stop token, just where it belongs.
    rejectable = [(value, answer) for value, answer in usable if answer.ended or not answer.stopped]
    if not choosable:
        return None
    high, best = max(choosable, key=lambda item: item[0])
    low, worst = min(rejectable, key=lambda item: item[0])
    if high <= low or best.text.strip() == worst.text.strip():
        return None
    row = prompt.row(chosen=[message("assistant", best.text)], rejected=[message("assistant", worst.text)])
    return row | {"score_chosen": high, "score_rejected": low}


def _trainable(prompt: Prompt, answer: Answer, row_tokenizer: RowTokenizer) -> bool:
    try:
        row_tokenizer.check(answer.text)
        row_tokenizer.row(prompt.row(completion=[message("assistant", answer.text)]))
    except UnusableRecord:
        return False
    return bool(answer.text.strip())


@dataclass
class PairOptions(RewardOptions):
    num_prompts: int = option(256, "How many prompts to draw.")
    num_samples: int = option(4, "Answers for each prompt.")
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    guide: bool = option(False, GUIDE_HELP)
    derive_instructions: bool | None = option(None, DERIVE_HELP)
    reader_version: int = field(default=READER_VERSION, init=False)  # resumed rounds keep the recorded version

    def __post_init__(self) -> None:
        if self.num_prompts < 1 or self.num_samples < 2:
            raise SproutError("pairs need --num_prompts of at least 1 and --num_samples of at least 2")


def make_pairs(
    name: str,
    prompts: str,
    out: Path,
    options: PairOptions,
    sampling: Sampling,
    seed: int = 0,
    overwrite: bool = False,
    device_options: DeviceOptions | None = None,
) -> dict[str, float]:
    """Write a TRL preference dataset with the scores to `out`, and return its counts."""
    with replaceable_folder(out, overwrite, inputs=[prompts, name]) as staging:
        pool = _prompt_pool(prompts, options, seed)
        reward_fn = _rewards_for(pool, options)
        drawn = random.Random(seed).sample(pool, min(options.num_prompts, len(pool)))
        drawn = mix_words(drawn, seed) if options.mix_words else drawn
        drawn = guided(drawn) if options.guide else drawn
        model, tokenizer = load_on_device(name, device_options or DeviceOptions())
        drawn, sampling = fitting(drawn, model, tokenizer), sampling.for_task(load_task(name))
        row_tokenizer = RowTokenizer(tokenizer, context_length(model.config) + 1)

        pairs, rewards = [], []
        written = sample_answers(model, tokenizer, drawn, sampling, seed, options.num_samples)
        for prompt, answers in zip(drawn, written, strict=True):
            values, _ = reward_fn([as_attempt(prompt, answer, tokenizer) for answer in answers])
            scored = [(value, answer) for value, answer in zip(values, answers, strict=True) if value is not None]
            rewards += [value for value, _ in scored]
            if pair := best_against_worst(prompt, scored, row_tokenizer):
                pairs.append(pair)
        if not pairs:
            raise SproutError(
                f"no pair: for all {len(drawn)} prompts, the answers were tied or none of them ended; "
                "raise --num_samples or --max_new_tokens"
            )

        counts: dict[str, float] = {"prompts": len(drawn), "pairs": len(pairs), "skipped": len(drawn) - len(pairs)}
        counts["mean_reward"] = round(fmean(rewards), 4)
        files = write_splits(staging, {"train": StagedRows(("train", "", 0, pair) for pair in pairs).typed("train")})
        settings = {"model": public_name(name), "source": public_name(prompts), "seed": seed}
        settings |= asdict(options) | asdict(sampling)
        settings |= {"reward": [reward.name for reward in reward_fn.rewards], "reward_funcs": None}
        write_json(staging / STATS_FILE, {"train": counts, "settings": settings})
        facts = [[key, code(value)] for key, value in (counts | settings).items() if value is not None]
        table = markdown_table([["fact", "value"], *facts])
        body = (
            "# Preference pairs\n\nModel-written answers, program-scored: no person or model labelled them. For each "
            "prompt, the answer with the highest reward is `chosen` and the one with the lowest is `rejected`."
        )
        write_card(staging, files, ["preference", "program-scored"], f"{body}\n\n{table}")
    return counts


def _prompt_pool(prompts: str, options: PairOptions, seed: int) -> list[Prompt]:
    reading = DataOptions(validation_fraction=0, columns=options.columns, keep_duplicates=False)
    reading.derive_instructions, reading.reader_version = options.derive_instructions, options.reader_version
    corpus = Corpus([prompts], "prompts", reading, seed=seed, splits=["train"], for_reward=bool(options.named_rewards))
    rows = read_rows(corpus, "train")
    drawn = islice(rows, _PROMPT_POOL) if options.reader_version == 1 else seeded_sample(rows, _PROMPT_POOL)
    return list(map(as_prompt, drawn))


def _rewards_for(pool: list[Prompt], options: PairOptions) -> Rewards:
    return Rewards(options, [prompt.instruction for prompt in pool], pool[0].example)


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
        options.reader_version = recorded["reader_version"]
        penalty = sampling.repetition_penalty or recorded.get("repetition_penalty", 1)
        sampling = replace(sampling, repetition_penalty=penalty)
    model_args.pin("dtype")  # every round, and every resume, then samples and trains in one precision
    device_options = DeviceOptions(args.device_name or ("cpu" if args.use_cpu else None), model_args.dtype)  # type: ignore[arg-type]
    pool = _prompt_pool(options.prompts, options, args.seed)
    _rewards_for(pool, options)  # fail early if the rewards cannot be used
    evaluation = EvaluationOptions(
        options.eval_prompts or options.prompts,
        num_prompts=options.num_eval_prompts,
        mix_words=options.mix_words,
        columns=options.columns,
        derive_instructions=options.derive_instructions,
        **values_of(options, RewardOptions),
    )
    evaluation.reader_version = options.reader_version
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
        raise SproutError(
            f"cannot resume {path.parent}: {', '.join(changed)} changed; "
            "use the earlier settings, or a new --output_dir"
        )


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
                pair_options.reader_version = options.reader_version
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
        if reward := results[-1]["scores"]["reward"]:
            logger.info("%s: reward %.2f", results[-1]["name"], reward["value"])
        report = suite.report(results)
        suite.layout.write(report, folder / "report.json")
    return suite.layout.comparison(report)
