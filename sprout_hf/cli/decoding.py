"""For the commands that decode greedily unless they are asked to sample."""

from dataclasses import replace

from sprout_hf.cli.arguments import Parser
from sprout_hf.engine.sampler import Sampling


def greedy_by_default(sampling: Sampling, parser: Parser) -> Sampling:
    return sampling if parser.given & {"temperature", "top_k", "top_p"} else replace(sampling, temperature=0.0)
