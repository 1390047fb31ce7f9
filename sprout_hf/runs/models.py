"""Load the model that a recipe trains, with or without LoRA, or create a new one for pretraining."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import ModelConfig, clone_chat_template, get_peft_config, get_quantization_config

from sprout_hf.assets import NANO
from sprout_hf.engine.families import family_of
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.adapters import adding_layers, base_stop_tokens
from sprout_hf.loading.configs import adapter_config, load_config
from sprout_hf.loading.devices import gains_from_bfloat16
from sprout_hf.loading.inspection import (
    CausalLM,
    complete_stop_tokens,
    count_embeddings,
    is_quantized,
    stop_tokens,
    turn_end_tokens,
    without_peft,
)
from sprout_hf.loading.models import load_model
from sprout_hf.loading.names import locate
from sprout_hf.tokenization.sequences import missing_embedding_error
from sprout_hf.trainers.configs import RecipeConfig
from sprout_hf.utils.options import Resolvable, option

logger = logging.getLogger(__name__)


@dataclass
class ModelArguments(Resolvable, ModelConfig):
    """TRL's `ModelConfig`, with LoRA on every linear layer and no dropout by default.

    Example:
        >>> model_args = ModelArguments("HuggingFaceTB/SmolLM2-135M-Instruct", use_peft=True)
    """

    model_name_or_path: str = option(NANO, "A folder, a Hub id, an adapter, or the embedded sprout-nano.")
    model_revision: str | None = option(None, "The model's branch, tag or commit on the Hub.")
    lora_dropout: float = option(0.0, "LoRA's dropout. Any value above 0 makes training on a CPU slower.")
    dtype: str | None = field(
        default="float32",
        metadata={
            "help": "The type of the frozen weights. By default bfloat16 under --bf16, and otherwise float32.",
            "choices": ["auto", "bfloat16", "float16", "float32"],
        },
    )
    resize_token_embeddings: bool = field(
        default=False, kw_only=True, metadata={"help": "Give the model an embedding for each token that lacks one."}
    )

    def __post_init__(self) -> None:
        if (self.load_in_8bit or self.load_in_4bit) and not self.use_peft:
            flag = "--load_in_8bit" if self.load_in_8bit else "--load_in_4bit"
            raise SproutError(f"{flag} needs --use_peft: quantized weights cannot be trained, only a LoRA adapter can")
        self.lora_target_modules: list[str] | None = self.lora_target_modules or ["all-linear"]
        super().__post_init__()
        self.remember_initial_values()


@dataclass
class ArchitectureArguments(Resolvable):
    """The size of a new model. The defaults give 1.6M parameters, which a laptop trains in minutes.

    Example:
        >>> size = ArchitectureArguments(hidden_size=256, num_hidden_layers=6)
    """

    tokenizer_name: str | None = option(None, "A Sprout tokenizer's folder. By default one is trained on the data.")
    vocab_size: int = option(4096, "The size of the tokenizer to train.")
    hidden_size: int = option(128, "The model's width.")
    intermediate_size: int | None = option(None, "The MLP's width. By default 8/3 of the width, rounded up to 256.")
    num_hidden_layers: int = option(4, "The model's depth.")
    num_attention_heads: int = option(4, "Attention heads in each layer.")
    max_position_embeddings: int = option(512, "The context.")
    position_embedding_type: str = option("rope", "rope or learned.")

    def __post_init__(self) -> None:
        self.remember_initial_values()


ModelSettings = ModelArguments | ArchitectureArguments


def load_policy(model_args: ModelArguments, args: RecipeConfig) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """Load the model that a recipe trains, with any LoRA or quantization, and its tokenizer.

    From an adapter, `use_peft` goes on training that adapter; otherwise it is merged, and every weight is trained.
    `args.model_init_kwargs` and `args.chat_template_path` are applied here and cleared, as the rows depend on them.

    Args:
        model_args: Which model to load, and its LoRA and quantization settings.
        args: The recipe's config, such as `SFTArguments`.

    Example:
        >>> model, tokenizer = load_policy(ModelArguments("sprout-nano", use_peft=True), SFTArguments())
    """
    _avoid_float16(model_args, args)
    if not args.recorded:  # a resumed run keeps the flags and the precision that it began with
        _refuse_unused_flags(model_args)
        _choose_precision(model_args, args)
    options: dict = {
        "revision": model_args.model_revision,
        "dtype": model_args.dtype,
        "attn_implementation": model_args.attn_implementation,
        "trust_remote_code": args.trust_remote_code,
    } | cast(dict, args.model_init_kwargs or {})
    args.model_init_kwargs = None
    if args.device.type == "mps":
        args.choose_device(load_config(model_args.model_name_or_path, args.trust_remote_code))
    model, tokenizer = load_model(
        model_args.model_name_or_path,
        device=args.device,
        quantization=options.pop("quantization_config", None) or get_quantization_config(model_args),
        keep_adapter=model_args.use_peft,
        **options,
    )
    with adding_layers(model, args.seed):
        model = _prepare_for_training(model, tokenizer, model_args, args, options["revision"])
    if model_args.is_unset("dtype") and model_args.dtype == "bfloat16":  # that choice is only for the frozen weights
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data = parameter.data.float()
    return model, tokenizer


def _avoid_float16(model_args: ModelArguments, args: RecipeConfig) -> None:
    """Undo the default of a GPU without bfloat16, if the user has asked for float32 or the model would overflow."""
    if not args.fp16 or not args.is_unset("fp16"):
        return
    config = load_config(model_args.model_name_or_path, args.trust_remote_code, model_args.model_revision)
    asks_for_float32 = model_args.dtype == "float32" and not model_args.is_unset("dtype")
    if asks_for_float32 or family_of(config.get_text_config().model_type).overflows_float16:
        args.set_default("fp16", False)
        args.set_bf16(bool(args.bf16))


def _choose_precision(model_args: ModelArguments, args: RecipeConfig) -> None:
    """Train in bfloat16 mixed precision on a CPU that gains from it. Frozen weights then need no float32 copy."""
    if not model_args.is_unset("dtype") or args.model_init_kwargs or get_quantization_config(model_args):
        return
    config = load_config(model_args.model_name_or_path, args.trust_remote_code, model_args.model_revision)
    if hasattr(config, "quantization_config"):
        return
    if args.use_cpu and args.is_unset("bf16") and gains_from_bfloat16(config):
        args.set_bf16(True)
    # The whole layers that an adapter has trained would be rounded as they load.
    adapter = adapter_config(model_args.model_name_or_path, model_args.model_revision)
    is_frozen = model_args.use_peft and not getattr(adapter, "modules_to_save", None)
    model_args.set_default("dtype", "bfloat16" if args.bf16 and is_frozen else "float32")


def _base_eos_to_learn(model: CausalLM, tokenizer: PreTrainedTokenizerBase, args: RecipeConfig) -> int | None:
    """Return the base model's stop token, if the adapter has to learn to write it after the end of its turn.

    Transformers' `generate` stops an adapter only at the stop tokens of its base model.
    """
    if args.dataset_preparation == "trl" or args.purpose == "prompts":
        return None
    known = base_stop_tokens(without_peft(model))
    return known[0] if known and not set(turn_end_tokens(tokenizer)) <= set(known) else None


def _refuse_unused_flags(model_args: ModelArguments) -> None:
    defaults = ModelArguments()
    needs = {"--use_peft": ("lora_", "use_rslora", "use_dora"), "--load_in_4bit": ("bnb_4bit", "use_bnb")}
    given = [name for name, value in vars(model_args).items() if value != getattr(defaults, name, value)]
    for flag, prefixes in needs.items():
        unused = [f"--{name}" for name in given if name.startswith(prefixes)]
        if unused and not getattr(model_args, flag[2:]):
            raise SproutError(
                f"{', '.join(unused)} would have no effect without {flag}; pass that too, or leave it out"
            )


def _prepare_for_training(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    model_args: ModelArguments,
    args: RecipeConfig,
    revision: str | None,
) -> CausalLM:
    """Apply the chat format, add any missing embeddings, and add LoRA or check the loaded adapter."""
    known_stops = stop_tokens(model, tokenizer)
    added_tokens = _set_chat_format(model, tokenizer, args)
    base_eos = _base_eos_to_learn(model, tokenizer, args) if model_args.use_peft else None
    args.base_eos_token_id = args.recorded.get("base_eos_token_id", base_eos)
    embeddings = count_embeddings(model)
    if embeddings < len(tokenizer):
        if model_args.resize_token_embeddings:
            added_tokens = list(range(embeddings, len(tokenizer)))
            model.resize_token_embeddings(len(tokenizer))
        elif (last := max(tokenizer.pad_token_id or 0, tokenizer.eos_token_id or 0)) >= embeddings:
            raise missing_embedding_error(tokenizer, last, embeddings)
    if is_quantized(model) and not model_args.use_peft:
        raise SproutError(
            f"{model_args.model_name_or_path} is quantized, so only an adapter can be trained: --use_peft"
        )
    if isinstance(model, PeftModel):
        if added_tokens:
            raise SproutError("the new tokens need embeddings, which this adapter cannot train; merge it first")
        if not args.recorded:
            _require_same_lora(model, model_args)
        logger.info("Training the adapter further, with its own rank and targets.")
    elif model_args.use_peft:
        # A base may have a token for the end of a turn that it never trained, and LoRA alone cannot learn to write it.
        if args.base_eos_token_id is not None:
            added_tokens += [token for token in turn_end_tokens(tokenizer) if token not in known_stops]
        model = _add_lora(model, model_args, revision, added_tokens)
        if not args.recorded:
            _require_named_modules(model, model_args)
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise SproutError("TRL cannot train LoRA on the head; merge such an adapter first with `sprout export`")
    return model


def _set_chat_format(model: CausalLM, tokenizer: PreTrainedTokenizerBase, args: RecipeConfig) -> list[int]:
    """Apply TRL's `eos_token` and `chat_template_path`, and return the ids of any tokens that were added."""
    stops, added = stop_tokens(model, tokenizer), []
    token = getattr(args, "eos_token", None)
    if token:
        if token not in tokenizer.get_vocab():
            raise SproutError(
                f"--eos_token {token} is not in the tokenizer's vocabulary; give one of its special tokens"
            )
        tokenizer.eos_token = token
    source = getattr(args, "chat_template_path", None)
    if source:
        with as_sprout_error(f"cannot take the chat template of {source}"):
            if source.endswith((".jinja", ".j2")):
                tokenizer.chat_template = Path(source).read_text("utf-8-sig")
            else:
                added = clone_chat_template(without_peft(model), tokenizer, locate(source))[2]
        vars(args)["chat_template_path"] = None
    model.generation_config.eos_token_id = list(dict.fromkeys([*stop_tokens(model, tokenizer), *stops]))
    complete_stop_tokens(model, tokenizer)
    return added


def _add_lora(model: PreTrainedModel, model_args: ModelArguments, revision: str | None, added: list[int]) -> PeftModel:
    config = cast(LoraConfig, get_peft_config(model_args))
    config.revision = revision
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding_names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in embeddings]
    if added:  # as in TRL, the input and output embeddings both learn the new tokens
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *embedding_names]))
    if model.config.tie_word_embeddings and set(embedding_names) & set(config.modules_to_save or []):
        config.ensure_weight_tying = True
    with as_sprout_error("cannot add LoRA"):
        return get_peft_model(model, config)


def _require_same_lora(model: PeftModel, model_args: ModelArguments) -> None:
    asked = get_peft_config(model_args)
    for name in ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora"):
        flag = name if name.startswith(("lora", "use")) else f"lora_{name}"
        differs = getattr(asked, name) not in ("all-linear", getattr(model.active_peft_config, name, None))
        if differs and not model_args.is_unset(flag):
            raise SproutError(
                f"{model_args.model_name_or_path} is an adapter with another --{flag}; leave that flag out to train "
                "it further, or merge it with `sprout export` to start a new one"
            )


def _require_named_modules(model: PeftModel, model_args: ModelArguments) -> None:
    names = [name for name, _ in model.named_modules()]
    for kind, wanted in (
        ("target", model_args.lora_target_modules),
        ("module to save", model_args.lora_modules_to_save),
    ):
        listed = wanted if isinstance(wanted, list) else []  # PEFT checks a single one itself
        unmatched = [module for module in listed if not any(name.endswith(f".{module}") for name in names)]
        if unmatched:
            raise SproutError(f"this model has no LoRA {kind} named {', '.join(unmatched)}")
