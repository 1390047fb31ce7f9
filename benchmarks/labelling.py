"""Two experiments on a labelling task: what a teacher's labels gain, and whether `sprout review` finds wrong labels."""

import argparse
import json
import random
import sys
from functools import cache
from pathlib import Path

import pandas as pd
from tasks import EmbeddingClassifier

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import scripted_server

import sprout_hf
from sprout_hf.cli.arguments import tune_process
from sprout_hf.engine.sampler import Sampling
from sprout_hf.loading.models import DeviceOptions
from sprout_hf.tasks.definition.files import load_task
from sprout_hf.tasks.definition.stated import TaskDataOptions
from sprout_hf.tasks.inference.models import LocalModel
from sprout_hf.tasks.pages.ranking import rank_rows, read_review_rows

MODEL, COLUMNS = "HuggingFaceTB/SmolLM2-135M-Instruct", {"prompt": "text", "completion": "category"}
ROWS_PER_LABEL, FLIPPED, REVIEWED = 2, 0.1, 0.15


@cache
def fitted(examples: tuple[str, ...]) -> EmbeddingClassifier:
    return EmbeddingClassifier(list(examples[::2]), [json.loads(answer)["label"] for answer in examples[1::2]])


def teach(request: dict) -> str:
    """Answer as a teacher that knows only the examples in its prompt."""
    *examples, question = (turn["content"] for turn in request["messages"])
    return json.dumps({"label": fitted(tuple(examples))([question])[0]})


def teacher(train: pd.DataFrame, test: pd.DataFrame, out: Path) -> None:
    labelled = train.groupby("category").sample(ROWS_PER_LABEL, random_state=0)
    rest = train.drop(labelled.index)
    with scripted_server(teach, logprobs=False) as (address, _):
        settings = {"examples": labelled, "max_examples": len(labelled), "columns": COLUMNS, "batch_size": 1}
        taught = sprout_hf.predict("embeddings", rest[["text"]], base_url=address, **settings)
    print(f"RESULT the teacher is right on {(taught.prediction == rest.category).mean():.1%} of {len(rest)} rows")
    for name, data in {"alone": labelled, "taught": [labelled, taught]}.items():
        run = sprout_hf.fit(MODEL, data, columns=COLUMNS, lora=True, output_dir=out / name)
        print(f"RESULT {name}:", sprout_hf.evaluate(run.path, test).report["models"][0]["scores"]["accuracy"])


def review(train: pd.DataFrame, test: pd.DataFrame, out: Path) -> None:
    rng, labels, flipped = random.Random(0), sorted(set(train.category)), train.sample(frac=FLIPPED, random_state=0)
    train.loc[flipped.index, "category"] = [rng.choice([x for x in labels if x != own]) for own in flipped.category]
    train.to_csv(file := out / "flipped.csv", index=False)
    run = str(sprout_hf.fit(MODEL, file, columns=COLUMNS, lora=True, output_dir=out / "flipped").path)
    model = LocalModel.load(run, DeviceOptions(), task := load_task(run))
    prompts = read_review_rows(str(file), TaskDataOptions(), task)
    wrong = set(flipped.text.str.strip())
    # Under its base's name, the model counts as not trained on the file, and so ranks the rows alone.
    for way, name in {"sprout review": run, "without the classifier": MODEL}.items():
        first = rank_rows(prompts, name, model, Sampling(temperature=0), file)[: round(REVIEWED * len(prompts))]
        found = sum(row.prompt.instruction.strip() in wrong for row in first)
        print(f"RESULT {way}: {found} of {len(wrong)} flipped rows are among the first {len(first)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["teacher", "review"])
    parser.add_argument("data", type=Path, help="A folder with train.csv and test.csv, which have text and category.")
    parser.add_argument("out", type=Path, help="A folder for the runs.")
    args = parser.parse_args()
    tune_process()
    args.out.mkdir(parents=True, exist_ok=True)
    splits = (pd.read_csv(args.data / f"{split}.csv") for split in ("train", "test"))
    {"teacher": teacher, "review": review}[args.experiment](*splits, args.out)


if __name__ == "__main__":
    main()
