"""Preference pairs from a model's own answers: the best of several against the worst, by a program's reward."""

import random
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

from sprout_hf.data.arrow import StagedRows
from sprout_hf.data.builder import write_card, write_splits
from sprout_hf.data.encoding import Encoder
from sprout_hf.data.samples import seeded_sample
from sprout_hf.data.settings import READER_VERSION, DataOptions
from sprout_hf.data.sources import STATS_FILE
from sprout_hf.data.splits import Corpus
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.pairs import best_against_worst
from sprout_hf.evaluation.prompts import Prompt, as_attempt, as_prompt, fitting, read_rows, write_answers
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.models import context_of, load_placed
from sprout_hf.markdown import code, table
from sprout_hf.options import option
from sprout_hf.outputs import replaceable_folder
from sprout_hf.rewards.options import RewardOptions, Rewards
from sprout_hf.storage import public_name, write_json
from sprout_hf.stories.prompts import DERIVE_HELP, GUIDE_HELP, guided, mix_words

_PROMPT_POOL = 50_000  # the prompts of a round are drawn from a sample of this many


@dataclass
class PairOptions(RewardOptions):
    num_prompts: int = option(256, "How many prompts to draw.")
    num_samples: int = option(4, "Answers for each prompt.")
    mix_words: bool = option(False, "Draw each prompt's words from different stories.")
    columns: str | None = option(None, "Which columns to read, as in prompt=question,completion=answer.")
    guide: bool = option(False, GUIDE_HELP)
    derive_instructions: bool | None = option(None, DERIVE_HELP)
    reader_version: int = field(default=READER_VERSION, init=False)  # resumed `rounds` keep theirs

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
    placement: Placement | None = None,
) -> dict[str, float]:
    """Write a TRL preference dataset with the scores to `out`, and return its counts."""
    with replaceable_folder(out, overwrite, inputs=[prompts, name]) as staging:
        pool = prompt_pool(prompts, options, seed)
        reward = rewards_for(pool, options)
        drawn = random.Random(seed).sample(pool, min(options.num_prompts, len(pool)))
        drawn = mix_words(drawn, seed) if options.mix_words else drawn
        drawn = guided(drawn) if options.guide else drawn
        model, tokenizer = load_placed(name, placement or Placement())
        drawn = fitting(drawn, model, tokenizer)
        encoder = Encoder(tokenizer, context_of(model.config) + 1)

        pairs, rewards = [], []
        written = write_answers(model, tokenizer, drawn, sampling, seed, options.num_samples)
        for prompt, answers in zip(drawn, written, strict=True):
            values, _ = reward([as_attempt(prompt, answer, tokenizer) for answer in answers])
            scored = [(value, answer) for value, answer in zip(values, answers, strict=True) if value is not None]
            rewards += [value for value, _ in scored]
            if pair := best_against_worst(prompt, scored, encoder):
                pairs.append(pair)
        if not pairs:
            raise SproutError(f"no pair: for all {len(drawn)} prompts, the answers were tied or none of them ended")

        counts: dict[str, float] = {"prompts": len(drawn), "pairs": len(pairs), "skipped": len(drawn) - len(pairs)}
        counts["mean_reward"] = round(fmean(rewards), 4)
        files = write_splits(staging, {"train": StagedRows(("train", "", 0, pair) for pair in pairs).typed("train")})
        settings = {"model": public_name(name), "source": public_name(prompts), "seed": seed}
        settings |= (
            asdict(options) | asdict(sampling) | {"reward": [own.name for own in reward.rewards], "reward_funcs": None}
        )
        write_json(staging / STATS_FILE, {"train": counts, "settings": settings})
        facts = [[key, code(value)] for key, value in (counts | settings).items() if value is not None]
        body = (
            "# Preference pairs\n\nModel-written answers, program-scored: no person or model labelled them. For each "
            "prompt, the answer with the highest reward is `chosen` and the one with the lowest is `rejected`."
        )
        write_card(staging, files, ["preference", "program-scored"], f"{body}\n\n{table([['fact', 'value'], *facts])}")
    return counts


def prompt_pool(prompts: str, options: PairOptions, seed: int) -> list[Prompt]:
    reading = DataOptions(validation_fraction=0, columns=options.columns, keep_duplicates=False)
    reading.derive_instructions, reading.reader_version = options.derive_instructions, options.reader_version
    corpus = Corpus([prompts], "prompts", reading, seed=seed, splits=["train"], for_reward=bool(options.named_rewards))
    rows = read_rows(corpus, "train")
    drawn = islice(rows, _PROMPT_POOL) if options.reader_version == 1 else seeded_sample(rows, _PROMPT_POOL)
    return list(map(as_prompt, drawn))


def rewards_for(pool: list[Prompt], options: PairOptions) -> Rewards:
    return Rewards(options, [prompt.instruction for prompt in pool], pool[0].case)
