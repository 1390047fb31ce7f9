"""KTO on answers that are labelled true or false, or on pairs. With no arguments it runs on embedded pairs.

accelerate launch recipes/kto.py --model_name_or_path MODEL --dataset_name DATA --output_dir OUT
"""

from collections.abc import Sequence

from sprout_hf.cli.arguments import parse_recipe
from sprout_hf.cli.console import command
from sprout_hf.training import (
    DataArguments,
    KTOArguments,
    ModelArguments,
    Run,
    SproutKTOTrainer,
    load_examples,
    load_policy,
)


@command
def main(argv: Sequence[str]) -> None:
    model_args, data_args, args = parse_recipe("kto", __doc__, argv, ModelArguments, DataArguments, KTOArguments)
    with Run(args, model_args) as run:
        model, tokenizer = load_policy(model_args, args)
        examples = load_examples(data_args, args, model, tokenizer)
        trainer = SproutKTOTrainer(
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
