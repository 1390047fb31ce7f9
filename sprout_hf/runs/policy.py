"""The model that a recipe trains: loaded, with or without LoRA, or new."""

import logging
from dataclasses import asdict
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import set_seed
from trl import get_peft_config, get_quantization_config

from sprout_hf.data.sources import SPLITS
from sprout_hf.errors import SproutError, blame
from sprout_hf.loading.models import load_model, load_tokenizer
from sprout_hf.model import SproutConfig, SproutForCausalLM, SproutTokenizer
from sprout_hf.runs.examples import open_corpus
from sprout_hf.trainers.configs import ArchitectureArguments, DataArguments, ModelArguments

logger = logging.getLogger(__name__)

_TOKENIZER_RECORDS = 200_000


def load_policy(model_args: ModelArguments, args: Any) -> tuple[Any, Any]:
    """The model and its tokenizer.

    From an adapter, `use_peft` goes on training that adapter; otherwise it is merged, and every weight is trained.
    """
    model, tokenizer = load_model(
        model_args.model_name_or_path,
        revision=model_args.model_revision,
        device=args.device,
        quantization=get_quantization_config(model_args),
        keep_adapter=model_args.use_peft,
        dtype=model_args.dtype,
        attn_implementation=model_args.attn_implementation,
    )
    if isinstance(model, PeftModel):
        logger.info("Training the adapter further, with its own rank and targets.")
    elif model_args.use_peft:
        set_seed(args.seed)
        config = get_peft_config(model_args)
        if model.config.tie_word_embeddings and {"embed_tokens", "lm_head"} & set(config.modules_to_save or []):
            config.ensure_weight_tying = True
        config.revision = model_args.model_revision
        with blame("cannot add LoRA"):
            model = get_peft_model(model, config)
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise SproutError("TRL cannot train LoRA on the head; merge such an adapter first with `sprout export`")
    return model, tokenizer


def new_policy(
    size: ArchitectureArguments, data_args: DataArguments, args: Any, limit: int | None = None
) -> tuple[Any, Any]:
    """A seeded Sprout model, with a tokenizer that is given or trained on the start of the training split."""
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
        corpus = open_corpus(data_args, args, None)
        splits = {
            split: [e.row["text"] for e in corpus.examples(split, limit or _TOKENIZER_RECORDS)] for split in SPLITS
        }
        if not splits["train"]:
            raise corpus.nothing_usable("train")
        with blame("cannot train the tokenizer"):
            tokenizer = SproutTokenizer.from_texts(splits["train"], size.vocab_size, size.max_position_embeddings)
        logger.info("Trained a tokenizer of %s tokens on %s texts.", f"{len(tokenizer):,}", f"{len(splits['train']):,}")
    torch.manual_seed(args.seed)
    return SproutForCausalLM(SproutConfig(**sizes | {"vocab_size": len(tokenizer)})), tokenizer
