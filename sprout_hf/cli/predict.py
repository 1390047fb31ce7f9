"""Answer every row of a file, and write it again with a `prediction` column. After a stop, run the same line again."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.decoding import greedy_by_default
from sprout_hf.cli.process import tune_process
from sprout_hf.data.requests import Requests
from sprout_hf.data.settings import FileOptions
from sprout_hf.engine.sampler import Sampling
from sprout_hf.errors import SproutError
from sprout_hf.evaluation.predicting import Predicting, predict
from sprout_hf.interop.cards import task_of
from sprout_hf.loading.devices import Placement
from sprout_hf.loading.names import locate


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("predict", __doc__, FileOptions, Sampling, Placement)
    parser.add_argument("model", help="A model or an adapter.")
    parser.add_argument("file", type=Path, help="A table, JSON, Parquet, or text with a prompt in each line.")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="A new .csv, .jsonl or .parquet file.")
    parser.add_argument("--columns", help="Which columns to read, as in prompt=question. By default as in training.")
    parser.add_argument("--choices", nargs="+", metavar="A,B,C", help="Answer with one of these, and its probability.")
    parser.add_argument("--prediction_column", default="prediction", metavar="NAME", help="The new column's name.")
    parser.add_argument("--seed", type=int, default=0, help="The seed, if you sample.")
    options, sampling, placement, args = parser.parse(argv)
    words = args.choices or []
    choices = [own.strip() for own in (words[0].split(",") if len(words) == 1 else words)]
    if choices and (len(choices) < 2 or len(set(choices)) < len(choices) or not all(choices)):
        parser.error("--choices takes two or more different labels, as in a,b,c")
    if not args.prediction_column.strip():
        parser.error("--prediction_column needs a name")
    if choices and (unused := parser.given & {"temperature", "top_k", "top_p", "max_new_tokens", "seed"}):
        parser.error(f"--choices takes the likeliest label, so it has no use for --{min(unused)}")
    task = task_of(locate(args.model))
    _require_trained(choices, task.get("answers", {}).get("labels", []), complete=task.get("from_all_rows", False))
    requests = Requests(args.file, args.columns, options, task.get("columns", {}))
    tune_process()
    job = Predicting(greedy_by_default(sampling, parser), args.seed, choices, args.prediction_column)
    count = predict(args.model, requests, args.out, job, placement)
    show(f"Wrote {count:,} row{'s' * (count > 1)} to {args.out}")


def _require_trained(choices: Sequence[str], labels: Sequence[str], complete: bool) -> None:
    """A label in another spelling has other tokens, whose probability says nothing. `labels` may not be `complete`."""
    by_lower_case = {label.casefold(): label for label in labels}
    for choice in (choice for choice in choices if choice not in labels):
        if nearest := difflib.get_close_matches(choice.casefold(), by_lower_case, 1, 0 if complete else 0.9):
            raise SproutError(
                f"the model was not trained on {choice!r}; its nearest label is {by_lower_case[nearest[0]]!r}"
            )
        if choice.endswith(","):
            raise SproutError(f"the choice {choice!r} ends in a comma; write --choices a,b,c without spaces")
