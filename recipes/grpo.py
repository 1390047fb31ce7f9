"""GRPO on prompts, against any reward. With no arguments it trains sprout-nano on the story reward.

accelerate launch recipes/grpo.py --model_name_or_path MODEL --dataset_name DATA --reward REWARD --output_dir OUT
"""

from collections.abc import Sequence

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command
from sprout_hf.training import (
    DataArguments,
    GRPOArguments,
    ModelArguments,
    Run,
    SproutGRPOTrainer,
    load_examples,
    load_policy,
)


@command
def main(argv: Sequence[str]) -> None:
    model_args, data_args, args = parse_recipe("grpo", __doc__, argv, ModelArguments, DataArguments, GRPOArguments)
    with Run(args, model_args) as run:
        model, tokenizer = load_policy(model_args, args)
        examples = load_examples(data_args, args, model, tokenizer)
        trainer = SproutGRPOTrainer(
            model=model,
            args=args,
            processing_class=tokenizer,
            train_dataset=examples.train,
            eval_dataset=examples.validation,
        )
        run.train(trainer, examples)


if __name__ == "__main__":
    main()
