"""Create a new Sprout model to pretrain, with a tokenizer that is trained on its data."""

import logging
from dataclasses import asdict

from sprout_hf.data.splitting import split_rows
from sprout_hf.data.transforms import transform_rows
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.models import load_tokenizer
from sprout_hf.model import SproutConfig, SproutForCausalLM, SproutTokenizer
from sprout_hf.runs.models import ArchitectureArguments
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.training.data import open_recipe_data
from sprout_hf.training.data_arguments import DataArguments
from sprout_hf.utils.isolation import fork_torch_rng

logger = logging.getLogger(__name__)


_TOKENIZER_RECORDS = 200_000


def new_policy(
    size: ArchitectureArguments, data_args: DataArguments, args: RecipeConfig, limit: int | None = None
) -> tuple[SproutForCausalLM, SproutTokenizer]:
    """Create a seeded Sprout model, with a tokenizer that is given or trained on a sample of the training split.

    Args:
        size: The model's size, and the tokenizer to use, if there is one.
        data_args: The text on which to train a tokenizer.
        args: The recipe's config, such as `PretrainArguments`.
        limit: Train the tokenizer on about this many records, instead of 200,000.

    Example:
        >>> model, tokenizer = new_policy(ArchitectureArguments(), DataArguments(), PretrainArguments())
    """
    sizes = asdict(size)
    name = sizes.pop("tokenizer_name")
    try:
        SproutConfig(**sizes)
    except Exception as error:
        raise SproutError(f"cannot build this model: {error.__cause__ or error}") from error
    if name:
        tokenizer = load_tokenizer(name)
        if not isinstance(tokenizer, SproutTokenizer):
            raise SproutError(f"{name} is not a Sprout tokenizer")
        tokenizer.model_max_length = size.max_position_embeddings
    else:
        data = open_recipe_data(data_args, args, None)
        texts = [
            item.row["text"] for item in transform_rows(data, split_rows(data, ["train"], limit or _TOKENIZER_RECORDS))
        ]
        if not texts:
            raise data.no_rows_error("train")
        with as_sprout_error("cannot train the tokenizer"):
            tokenizer = SproutTokenizer.from_texts(texts, size.vocab_size, size.max_position_embeddings)
        logger.info("Trained a tokenizer of %s tokens on %s texts.", f"{len(tokenizer):,}", f"{len(texts):,}")
    sizes["vocab_size"] = len(tokenizer)
    config = SproutConfig(**sizes)
    args.choose_device(config)
    with fork_torch_rng(args.seed):
        return SproutForCausalLM(config), tokenizer
