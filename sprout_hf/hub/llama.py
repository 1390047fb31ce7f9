"""Turn a Sprout model and its tokenizer into classes of Transformers, which load without this package."""

from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend

from sprout_hf.errors import SproutError

_SHARED_FIELDS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    max_position_embeddings rope_parameters rms_norm_eps tie_word_embeddings bos_token_id eos_token_id pad_token_id"""


def to_llama(name: str, model: PreTrainedModel) -> LlamaForCausalLM:
    if model.config.model_type != "sprout":
        raise SproutError(
            f"{name} is a {model.config.model_type} model, which has no Llama form here; leave out --format"
        )
    if model.config.position_embedding_type != "rope":
        raise SproutError(f"{name} has learned positions, which have no Llama form; export it with --format sprout")
    llama = LlamaForCausalLM(LlamaConfig(**{field: getattr(model.config, field) for field in _SHARED_FIELDS.split()}))
    llama.load_state_dict(model.state_dict())
    llama.generation_config = model.generation_config
    return llama


def stock_tokenizer(tokenizer: PreTrainedTokenizerBase) -> TokenizersBackend:
    """Return the tokenizer as a class of Transformers, which loads without this package."""
    settings = ("eos_token", "pad_token", "chat_template", "model_max_length", "padding_side", "model_input_names")
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer, **{name: getattr(tokenizer, name) for name in settings}
    )
