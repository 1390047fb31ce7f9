"""DPO on preference pairs, against the frozen starting model. With no arguments it runs on embedded pairs.

accelerate launch recipes/dpo.py --model_name_or_path MODEL --dataset_name DATA --output_dir OUT
"""

from collections.abc import Sequence

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command
from sprout_hf.training import (
    DataArguments,
    DPOArguments,
    ModelArguments,
    Run,
    SproutDPOTrainer,
    load_examples,
    load_policy,
)


@command
def main(argv: Sequence[str]) -> None:
    model_args, data_args, args = parse_recipe("dpo", __doc__, argv, ModelArguments, DataArguments, DPOArguments)
    with Run(args, model_args) as run:
        model, tokenizer = load_policy(model_args, args)
        examples = load_examples(data_args, args, model, tokenizer)
        trainer = SproutDPOTrainer(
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
