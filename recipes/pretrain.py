"""Train a tokenizer and a base model on plain text, cut into context-sized windows.

accelerate launch recipes/pretrain.py --dataset_name STORIES --output_dir OUT
"""

from collections.abc import Sequence

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command
from sprout_hf.training import (
    ArchitectureArguments,
    DataArguments,
    PretrainArguments,
    Run,
    SproutSFTTrainer,
    load_examples,
    new_policy,
)


@command
def main(argv: Sequence[str]) -> None:
    size, data_args, args = parse_recipe(
        "pretrain", __doc__, argv, ArchitectureArguments, DataArguments, PretrainArguments
    )
    with Run(args, size) as run:
        model, tokenizer = new_policy(size, data_args, args)
        examples = load_examples(data_args, args, model, tokenizer)
        trainer = SproutSFTTrainer(
            model=model,
            args=args,
            processing_class=tokenizer,
            train_dataset=examples.train,
            eval_dataset=examples.validation,
            replay_dataset=examples.replay,
        )
        run.train(trainer, examples)


if __name__ == "__main__":
    main()
