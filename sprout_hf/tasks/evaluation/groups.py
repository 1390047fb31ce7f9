"""Score the rows of each value of a column apart, for `--by`."""

from collections import defaultdict
from collections.abc import Sequence

from sprout_hf.data.records import normalise_key
from sprout_hf.errors import SproutError
from sprout_hf.storage import Json
from sprout_hf.tasks.inference.prompts import Prompt
from sprout_hf.tasks.scoring.answers import summarise
from sprout_hf.tasks.scoring.intervals import format_estimate
from sprout_hf.utils.display import listed

_MOST_GROUPS = 50
_BLANK = "(blank)"


def group_of_each(prompts: Sequence[Prompt], column: str, source: str) -> list[str]:
    """Return each prompt's value in the `column`, which must divide them into a few groups."""
    names = dict.fromkeys(name for prompt in prompts for name in prompt.own_columns)
    name = next((name for name in names if normalise_key(name) == normalise_key(column)), None)
    if name is None:
        others = f"it takes {listed(list(names))}" if names else "name a file that has it with --prompts"
        raise SproutError(f"{source} has no column {column!r} beside its prompt and answer for --by; {others}")
    groups = [prompt.own_columns.get(name, "").strip() or _BLANK for prompt in prompts]
    if len(set(groups)) > _MOST_GROUPS:
        raise SproutError(
            f"--by {column} gives {len(set(groups)):,} groups; name a column of at most {_MOST_GROUPS} values"
        )
    return groups


def score_groups(samples: Sequence[Json], groups: Sequence[str]) -> dict[str, Json]:
    """Return the number of `rows`, how many are `wholly_right`, and the `scores` of each group, the largest first."""
    members: dict[str, list[Json]] = defaultdict(list)
    for sample, group in zip(samples, groups, strict=True):
        members[group].append(sample)
    return {
        group: {
            "rows": len(own),
            "wholly_right": sum(bool(sample.get("is_right")) for sample in own),
            "scores": summarise([_filled(sample["score"]) for sample in own]),
        }
        for group, own in sorted(members.items(), key=lambda item: -len(item[1]))
    }


def _filled(score: Json) -> Json:
    return {name: value for name, value in score.items() if value is not None}


def group_table(report: Json, label: str, form: str) -> list[list[str]]:
    """Return a row for each group, with each model's main score, which has this `label` and format."""
    models, name = report["models"], report["main_score"]
    if "groups" not in models[0]:
        return []
    table = [[report["settings"]["by"], "rows", *(f"{model['name']}: {label}" for model in models)]]
    for group, first in models[0]["groups"].items():
        scores = (model["groups"][group]["scores"].get(name) for model in models)
        table.append([group, f"{first['rows']:,}", *(format_estimate(own, form) if own else "-" for own in scores)])
    return table
