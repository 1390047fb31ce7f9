"""Fit the baselines to the whole training file of each public task, and give their test scores and seconds."""

import argparse
import time
from pathlib import Path

from tasks import TASKS, rows_of

from sprout_hf.data.opening import open_data
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.answers import reference_of
from sprout_hf.tasks.definition.finding_tags import find_tags
from sprout_hf.tasks.definition.task import Task
from sprout_hf.tasks.scoring.answers import SCORE_NAMES, kind_of, score_predictions
from sprout_hf.tasks.scoring.baselines import baseline_predictions
from sprout_hf.utils.display import markdown_table


def measure(name: str, folder: Path) -> list[list[str]]:
    columns, shown = TASKS[name]
    train_file, test_file = (next(folder.glob(f"{split}.*")) for split in ("train", "test"))
    train, test = rows_of(train_file, columns), rows_of(test_file, columns)
    tags = find_tags(open_data([str(train_file)], "supervised", DataOptions(columns=columns)), None, Task())
    kind, started = kind_of(test, Task(tags=tags)), time.perf_counter()
    predictions = baseline_predictions(test, train, kind)
    seconds = time.perf_counter() - started
    answers = list(map(reference_of, test))
    scores = {baseline: score_predictions(own, answers, kind)[0]["scores"] for baseline, own in predictions.items()}
    lines = []
    for score in shown:
        best = max(scores, key=lambda baseline: scores[baseline][score]["value"])
        lines.append([name, SCORE_NAMES[score], best, f"{scores[best][score]['value']:.1%}", f"{seconds:.1f}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder with a subfolder for each task, which holds train and test.")
    data = parser.parse_args().data
    lines = [line for name in TASKS for line in measure(name, data / name)]
    print(markdown_table([["task", "score", "best baseline", "value", "seconds"], *lines]))


if __name__ == "__main__":
    main()
