"""What comes from `trl.experimental`, without its warning: the range of TRL's versions and the tests cover that."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

__all__ = ["ORPOConfig", "ORPOTrainer"]
