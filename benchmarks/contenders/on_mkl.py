"""A recipe with PyTorch's default matmul library, which the other contenders get."""

import sys

from sprout_hf.cli import main
from sprout_hf.engine import linear

if __name__ == "__main__":
    linear.prefers_onednn = lambda: False
    main(sys.argv[1:])
