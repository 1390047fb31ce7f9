"""What `import sprout_hf` tells PEFT: the modules to adapt by default, and the base that an adapter needs."""

from peft import PeftModel
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from peft.utils import hotswap

from sprout_hf.loading.nano_versions import fitting_the_base

DEFAULT_TARGETS["sprout"] = DEFAULT_TARGETS["llama"]
PeftModel.load_adapter = fitting_the_base(PeftModel.load_adapter)  # type: ignore[method-assign]
hotswap.hotswap_adapter = fitting_the_base(hotswap.hotswap_adapter)
