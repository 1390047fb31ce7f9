"""`DataArguments`: which data a recipe reads, and how."""

from dataclasses import KW_ONLY, dataclass, field

from sprout_hf.errors import SproutError
from sprout_hf.stories.options import DataOptions
from sprout_hf.utils.in_memory import InMemory, NameOrData
from sprout_hf.utils.options import option


@dataclass
class DataArguments(DataOptions):
    """Which data a recipe reads, and how: `DataOptions`, plus the dataset's name and the settings of TRL's scripts.

    Example:
        >>> data_args = DataArguments(dataset_name="tickets.csv", columns="prompt=Message,completion=Team")
    """

    dataset_name: list[str] | str | None = field(
        default=None, metadata={"help": "Files, folders or Hub datasets. By default an embedded sample.", "nargs": "+"}
    )
    replay_dataset: NameOrData | None = option(None, "Plain text to mix into every step, which holds the base loss.")
    _: KW_ONLY
    dataset_streaming: bool = option(False, "Stream the dataset, which needs --max_steps. TRL then prepares it.")
    datasets: list[dict] | None = field(default=None, metadata={"help": "In a config: TRL's mixture of datasets."})
    streaming: bool = option(False, "Stream the mixture.")
    test_split_size: float | None = option(None, "The share of the mixture to validate on.")
    ignore_bias_buffers: bool = option(False, "Keep DDP from syncing the model's boolean buffers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset_name, list) and len(self.dataset_name) == 1:
            (self.dataset_name,) = self.dataset_name
        if self.datasets and self.dataset_name:
            raise SproutError("give `datasets` or --dataset_name, not both")
        if not self.datasets and (self.streaming or self.test_split_size):
            raise SproutError(
                "streaming and test_split_size are for `datasets`; see --dataset_streaming and --validation_fraction"
            )

    @property
    def dataset_names(self) -> list[NameOrData]:
        """Return the names as a list. From Python, it may also hold paths and data in memory."""
        names = [self.dataset_name] if isinstance(self.dataset_name, str | InMemory) else self.dataset_name or ()
        return [name if isinstance(name, InMemory) else str(name) for name in names]
