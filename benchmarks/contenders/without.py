"""A recipe with one of the engine's optimizations turned off: `without.py NAME RECIPE FLAGS...`."""

import sys

from sprout_hf.cli import main
from sprout_hf.engine import forward, kv_cache, linear, patch
from sprout_hf.trainers import updates

# For each, the modules that ask whether to use it, the function that they ask, and the answer that means no.
SWITCHES = {
    "onednn": ([linear], "prefers_onednn", False),
    "layer loop": ([forward, kv_cache], "has_stock_layers", False),
    "shared prefixes": ([forward, updates], "shares_prefixes", False),
    "second worker": ([patch, updates, kv_cache], "count_workers", 1),
}

if __name__ == "__main__":
    modules, function, answer = SWITCHES[sys.argv[1]]
    for module in modules:
        if not hasattr(module, function):
            sys.exit(f"{module.__name__} has no {function}")
        setattr(module, function, lambda *_, **__: answer)
    main(sys.argv[2:])
