"""The plain sentences that a report opens with."""

from collections.abc import Mapping

from sprout_hf.storage import Json
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS, Estimate
from sprout_hf.tasks.scoring.verdicts import verdict
from sprout_hf.utils.display import counted


def summary(report: Json, formats: Mapping[str, tuple[str, str]]) -> list[str]:
    """Say how good the best model is, beside the baselines and the other models. `formats` has each score's label."""
    best, key = report["models"][report["best_model"]], report["main_score"]
    sentences = []
    if report["baselines"]:
        rows = sum(bool(sample["answer"]) for sample in best["samples"])
        right = f"{best['wholly_right']:,} of {counted(rows, 'row')} wholly right ({best['wholly_right'] / rows:.0%})"
        rival = report["baselines"][0]
        sentences.append(f"{best['name']} gets {right}.")
        rival_right = f"{rival['wholly_right']:,} ({rival['wholly_right'] / rows:.0%})"
        sentences.append(f"Without a language model, the {rival['name']} gets {rival_right}.")
        sentences = [" ".join(sentences), verdict(best["name"], key, report["baselines"])]
    if key in formats:
        sentences += _comparisons(report, *formats[key])
    if report["near_copies"]:
        count = counted(report["near_copies"], "row")
        sentences.append(f"The training data has a near copy of {count}, so new rows may score lower.")
    if report["model_labelled"]:
        sentences.append("A model labelled these rows, so the scores measure agreement with it.")
    return sentences


def _comparisons(report: Json, label: str, form: str) -> list[str]:
    """Say whether each model differs from the first by more than noise, and of several, the best from the second."""
    first, *others = models = report["models"]
    key, sentences = report["main_score"], []
    if len(models) > 2 and report.get("lead_over_second"):
        best, second = (models[index]["name"] for index in report["ranking"][:2])
        sentences.append(f"The best of these models on {label} is {best}.")
        sentences.append(_describe_change(best, second, report["lead_over_second"], label, "%" in form))
        if not report["lead_over_second"]["value"]:
            sentences.append("The lower instruction loss breaks the tie.")
        sentences = [" ".join(sentences)]
    for model in others:
        change = model.get("differences", {}).get(key)
        is_told = sentences and {model["name"], first["name"]} == {models[i]["name"] for i in report["ranking"][:2]}
        if change and not is_told:
            sentences.append(_describe_change(model["name"], first["name"], change, label, "%" in form))
    differing = models[-1].get("differing_rows")
    if differing:
        names = " and ".join(model["name"] for model in models[-2:])
        sentences.append(f"{names} answer differently on {len(differing['rows'])} of {differing['of']} rows.")
    return sentences


def _describe_change(name: str, first_name: str, change: Estimate, label: str, is_share: bool) -> str:
    """Say how far a model's score lies from the first model's, and whether that is more than noise."""
    if is_share:
        size = counted(round(abs(change["value"]) * 100), "point")
        interval = f"{change['low'] * 100:+.0f} to {change['high'] * 100:+.0f}"
    else:
        size = f"{abs(change['value']):.2f}"
        interval = f"{change['low']:+.2f} to {change['high']:+.2f}"
    side = "level with"
    if change["value"]:
        side = f"{size} above" if change["value"] > 0 else f"{size} below"
    is_clear = change["n"] >= FEWEST_ROWS and (change["low"] > 0 or change["high"] < 0)
    noise = "is more than noise" if is_clear else "could be noise"
    return f"On {label}, {name} is {side} {first_name} ({interval}): that {noise}."
