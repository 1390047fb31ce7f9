"""What guided decoding gains in words and costs in fluency: one model, on the same prompts and seeds, in four ways."""

import argparse
from dataclasses import replace

from sprout_hf.assets import NANO
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import load_on_device
from sprout_hf.stories.evaluation import EvaluationOptions, StorySuite, guided
from sprout_hf.stories.instructions import format_instruction, parse_instruction
from sprout_hf.tasks.evaluation.losses import judge_loss
from sprout_hf.tasks.inference.prompts import Prompt, sample_answers
from sprout_hf.tokenization.rows import message
from sprout_hf.utils.display import markdown_table


def untold(prompt: Prompt) -> Prompt:
    fields = parse_instruction(prompt.instruction) | {"words": "", "sentence": ""}
    return replace(prompt, messages=[message("user", format_instruction(fields))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories")
    parser.add_argument("--model", default=NANO)
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--half", default="second", choices=["first", "second"])
    parser.add_argument("--num_prompts", type=int, default=200)
    args = parser.parse_args()
    options = EvaluationOptions(
        args.stories, num_prompts=args.num_prompts, half=args.half, judge=args.judge, mix_words=True
    )
    suite = StorySuite(options, Sampling())
    model, tokenizer = load_on_device(args.model, suite.device_options)
    asked = suite.prompts
    ways = {
        "nothing asked for": [untold(own) for own in asked],
        "unaided": asked,
        "guided": guided(asked),
        "guided, and not in the prompt": [untold(own) for own in guided(asked)],
    }
    results = []
    for name, prompts in ways.items():
        written = [own[0] for own in sample_answers(model, tokenizer, prompts, suite.sampling, options.seed)]
        results.append({"name": name, **suite.score_answers(asked, written)})
        results[-1]["scores"]["judge_loss"] = judge_loss(*suite.judge, [own.text for own in written])
    (_, *names), *rows = suite.layout.comparison(suite.report(results))
    print(markdown_table([["", *names], *rows]))


if __name__ == "__main__":
    main()
