"""The model's classes. Their three files are copied into every saved model, so they import only each other."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from .configuration_sprout import SproutConfig
from .modeling_sprout import SproutForCausalLM, SproutForSequenceClassification, SproutModel
from .tokenization_sprout import SproutTokenizer

__all__ = ["SproutConfig", "SproutForCausalLM", "SproutForSequenceClassification", "SproutModel", "SproutTokenizer"]

AutoConfig.register(SproutConfig.model_type, SproutConfig)
AutoModel.register(SproutConfig, SproutModel)
AutoModelForCausalLM.register(SproutConfig, SproutForCausalLM)
AutoModelForSequenceClassification.register(SproutConfig, SproutForSequenceClassification)
AutoTokenizer.register(SproutConfig, tokenizer_class=SproutTokenizer)

SproutConfig.register_for_auto_class()
SproutModel.register_for_auto_class("AutoModel")
SproutForCausalLM.register_for_auto_class("AutoModelForCausalLM")
SproutForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
SproutTokenizer.register_for_auto_class()
