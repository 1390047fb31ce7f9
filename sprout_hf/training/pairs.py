"""Make preference pairs from a model's best and worst answers (`sprout pairs`)."""

import logging
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from sprout_hf.data.locations import STATS_FILE
from sprout_hf.data.opening import open_data
from sprout_hf.data.prepared import write_card, write_splits
from sprout_hf.data.settings import READER_VERSION
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.loading.inspection import context_length
from sprout_hf.loading.models import DeviceOptions, load_on_device
from sprout_hf.storage import public_name, write_json
from sprout_hf.stories.evaluation import DERIVE_HELP, guided, mix_words
from sprout_hf.stories.guided import GUIDE_HELP
from sprout_hf.stories.options import DataOptions
from sprout_hf.stories.rewards import StoryRewardOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.reading import read_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tasks.inference.models import sampling_for
from sprout_hf.tasks.inference.prompts import Answer, Prompt, as_prompt, fitting, sample_answers
from sprout_hf.tasks.scoring.attempts import as_attempt
from sprout_hf.tokenization.datasets import StagedRows
from sprout_hf.tokenization.rows import Row, UnusableRecord, message
from sprout_hf.tokenization.sequences import RowTokenizer
from sprout_hf.trainers.rewards import Rewards
from sprout_hf.utils.display import code, markdown_table
from sprout_hf.utils.options import option
from sprout_hf.utils.outputs import replaceable_folder
from sprout_hf.utils.sampling import seeded_sample

logger = logging.getLogger(__name__)

_PROMPT_POOL = 50_000  # the prompts of a round are drawn from a sample of this many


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
class PairOptions(StoryRewardOptions):
    num_prompts: int = option(256, "How many prompts to draw.")
    num_samples: int = option(4, "Answers for each prompt.")
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    guide: bool = option(False, GUIDE_HELP)
    derive_instructions: bool | None = option(None, DERIVE_HELP)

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
        pool = prompt_pool(prompts, options, seed)
        reward_fn = rewards_for(pool, options)
        drawn = random.Random(seed).sample(pool, min(options.num_prompts, len(pool)))
        drawn = mix_words(drawn, seed) if options.mix_words else drawn
        drawn = guided(drawn) if options.guide else drawn
        model, tokenizer = load_on_device(name, device_options or DeviceOptions())
        row_tokenizer, task = RowTokenizer(tokenizer, context_length(model.config) + 1), load_task(name)
        drawn, sampling = fitting(drawn, model, tokenizer, task), sampling_for(task, sampling)
        drawn = [prompt.shortened(task, row_tokenizer) for prompt in drawn]

        pairs, rewards = [], []
        written = sample_answers(model, tokenizer, drawn, sampling, seed, options.num_samples)
        for prompt, answers in zip(drawn, written, strict=True):
            values, _ = reward_fn([as_attempt(prompt, answer, tokenizer) for answer in answers])
            scored = [(value, answer) for value, answer in zip(values, answers, strict=True) if value is not None]
            rewards += [value for value, _ in scored]
            pair = best_against_worst(prompt, scored, row_tokenizer)
            if pair:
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
        settings |= asdict(options) | asdict(sampling) | {"reader_version": READER_VERSION}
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


def prompt_pool(prompts: str, options: PairOptions, seed: int) -> list[Prompt]:
    reading = DataOptions(validation_fraction=0, columns=options.columns, keep_duplicates=False)
    reading.derive_instructions = options.derive_instructions
    data = open_data([prompts], "rewards" if options.named_rewards else "prompts", reading, splits=["train"])
    rows = read_rows(data, StatedTask(reading), "train", seed)
    return list(map(as_prompt, seeded_sample(rows, _PROMPT_POOL)))


def rewards_for(pool: list[Prompt], options: PairOptions) -> Rewards:
    return Rewards(options, [prompt.instruction for prompt in pool], pool[0].example)
