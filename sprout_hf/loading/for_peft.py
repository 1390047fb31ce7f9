"""What `import sprout_hf` tells PEFT: the modules that a `LoraConfig` adapts by default, which are Llama's."""

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

DEFAULT_TARGETS["sprout"] = DEFAULT_TARGETS["llama"]
