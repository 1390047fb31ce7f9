"""The recipes' settings: the general ones, joined with those of the task that the package carries."""

from dataclasses import dataclass, fields
from typing import ClassVar

from sprout_hf.runs.settings import ArchitectureArguments, DatasetOptions, ModelArguments
from sprout_hf.storage import Json
from sprout_hf.stories.reading import StoryOptions
from sprout_hf.stories.rewards import StoryRewardOptions
from sprout_hf.stories.weights import WeightOptions
from sprout_hf.trainers.methods import (
    DPORecipeConfig,
    GRPORecipeConfig,
    KTORecipeConfig,
    ORPORecipeConfig,
    PretrainRecipeConfig,
    SFTRecipeConfig,
)

_WEIGHTS = tuple(field.name for field in fields(WeightOptions))


class _Weighted(WeightOptions):
    def result_settings(self) -> Json:
        return super().result_settings() | {name: getattr(self, name) for name in _WEIGHTS}  # type: ignore[misc]


@dataclass
class DataArguments(DatasetOptions, StoryOptions):
    pass


@dataclass
class SFTArguments(_Weighted, SFTRecipeConfig):
    pass


@dataclass
class PretrainArguments(PretrainRecipeConfig, SFTArguments):
    inapplicable: ClassVar[tuple[str, ...]] = (*PretrainRecipeConfig.inapplicable, *_WEIGHTS)


@dataclass
class DPOArguments(_Weighted, DPORecipeConfig):
    pass


@dataclass
class ORPOArguments(ORPORecipeConfig):
    pass


@dataclass
class KTOArguments(KTORecipeConfig):
    pass


@dataclass
class GRPOArguments(StoryRewardOptions, GRPORecipeConfig):
    pass


RECIPES: dict[str, tuple[type, ...]] = {
    "sft": (ModelArguments, DataArguments, SFTArguments),
    "dpo": (ModelArguments, DataArguments, DPOArguments),
    "orpo": (ModelArguments, DataArguments, ORPOArguments),
    "kto": (ModelArguments, DataArguments, KTOArguments),
    "grpo": (ModelArguments, DataArguments, GRPOArguments),
    "pretrain": (ArchitectureArguments, DataArguments, PretrainArguments),
}
