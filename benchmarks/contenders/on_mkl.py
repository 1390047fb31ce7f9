"""A recipe with PyTorch's default matmul library, which the other contenders get."""

import sys

from sprout_hf.cli import main
from sprout_hf.engine import matmul

if __name__ == "__main__":
    matmul.prefers_onednn = lambda: False
    main(sys.argv[1:])
