"""A recipe's settings for its model and its data. Those for training are the trainers' configs."""

from dataclasses import KW_ONLY, dataclass, field

from trl import ModelConfig

from sprout_hf.assets import NANO
from sprout_hf.data.settings import DataOptions
from sprout_hf.errors import SproutError
from sprout_hf.options import Resolvable, option


@dataclass
class DataArguments(DataOptions):
    """A recipe's data: `DataOptions`, with the name to read and the keys of TRL's scripts.

    Example:
        >>> data_args = DataArguments(dataset_name="tickets.csv", columns="prompt=Message,completion=Team")
    """

    dataset_name: str | None = option(None, "A file, folder or Hub dataset. By default a small embedded sample.")
    replay_dataset: str | None = option(None, "Plain text to mix into every step, which holds the base loss.")
    _: KW_ONLY
    dataset_streaming: bool = option(False, "Stream the dataset, which needs --max_steps. TRL then prepares it.")
    datasets: list[dict] | None = field(default=None, metadata={"help": "In a config: TRL's mixture of datasets."})
    streaming: bool = option(False, "Stream the mixture.")
    test_split_size: float | None = option(None, "The share of the mixture to validate on.")
    ignore_bias_buffers: bool = option(False, "Keep DDP from syncing the model's boolean buffers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.datasets and self.dataset_name:
            raise SproutError("give `datasets` or --dataset_name, not both")
        if not self.datasets and (self.streaming or self.test_split_size):
            raise SproutError(
                "streaming and test_split_size are for `datasets`; see --dataset_streaming and --validation_fraction"
            )


@dataclass
class ModelArguments(Resolvable, ModelConfig):
    """TRL's `ModelConfig`, with LoRA on every linear layer and no dropout by default.

    Example:
        >>> model_args = ModelArguments("HuggingFaceTB/SmolLM2-135M-Instruct", use_peft=True)
    """

    model_name_or_path: str = option(NANO, "A folder, a Hub id, an adapter, or the embedded sprout-nano.")
    lora_dropout: float = option(0.0, "LoRA's dropout. Above 0, a CPU runs one lane and shares no prefixes.")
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
    """A new model's size. The defaults give 1.6M parameters, which a laptop trains in minutes."""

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
