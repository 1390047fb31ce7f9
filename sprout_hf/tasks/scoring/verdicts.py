"""Say in words how a model's score compares with the best baseline's, and what may make it look too good."""

from collections.abc import Callable, Sequence

from sprout_hf.storage import Json
from sprout_hf.tasks.scoring.answers import SCORE_NAMES
from sprout_hf.tasks.scoring.intervals import FEWEST_ROWS, Estimate, format_estimate
from sprout_hf.utils.display import counted, listed


def verdict(model: str, main_score: str, baselines: Sequence[Json]) -> str:
    """Return whether `model` beats the best of the `baselines` by more than noise, and on which keys it does not."""
    best, lead = baselines[0], baselines[0]["lead"]
    if lead["n"] < FEWEST_ROWS:
        return f"With {counted(lead['n'], 'row')}, there are too few to say how {model} compares with the baselines."
    points, low, high = (round(100 * value) for value in (lead["value"], lead["low"], lead["high"]))
    sign = "+" if points >= 0 else ""
    change = f"{sign}{counted(points, 'point')} ({low:+} to {high:+})"
    comparison = f"{model} {_standing(lead)} the best baseline, the {best['name']}"
    sentence = f"On {SCORE_NAMES[main_score]}, {comparison}: {change}."
    keys = unbeaten_keys(baselines)
    return f"{sentence} But it has no clear lead on {_fields(keys, repr)}." if keys else sentence


def unbeaten_keys(baselines: Sequence[Json]) -> list[str]:
    """Return the keys of JSON on which a model that wins overall has no clear lead over one of the baselines."""
    if baselines[0]["lead"]["low"] <= 0:
        return []
    return list(dict.fromkeys(key for baseline in baselines for key in baseline["unbeaten_keys"]))


def describe_held_out(held_out: Json, quote: Callable[[str], str] = repr) -> str:
    """Describe a run's score on its held-out rows, as its record has it. `quote` marks the name of a field."""
    score, baseline = held_out["score"], held_out["baseline"]
    rows = counted(score["n"], f"held-out {held_out.get('unit', 'row')}")
    text = f"{SCORE_NAMES[held_out['main_score']]} {format_estimate(score)} on {rows}"
    if held_out.get("model_labelled"):
        text += " that a model labelled"
    if "wholly_right" in held_out:
        text += f" ({held_out['wholly_right']:,} wholly right)"

    rival = f"the {baseline['name']} at {baseline['score']['value']:.0%}"
    if score["n"] < FEWEST_ROWS:
        text += f", which are too few to compare it with {rival}"
    else:
        text += f", which {_standing(baseline['lead'])} {rival}"
        if held_out.get("unbeaten_keys"):
            text += f", but has no clear lead on {_fields(held_out['unbeaten_keys'], quote)}"
    if held_out.get("near_copies"):
        text += f"; the training data has a near copy of {held_out['near_copies']:,} of them"
    if held_out.get("may_be_trained"):
        text += "; it is not known whether earlier training had these rows"
    return text


def _fields(keys: Sequence[str], quote: Callable[[str], str]) -> str:
    noun = "fields" if len(keys) > 1 else "field"
    return f"the {noun} {listed(list(map(quote, keys)))}"


def _standing(lead: Estimate) -> str:
    if lead["low"] > 0:
        return "beats"
    if lead["high"] < 0:
        return "is worse than"
    return "may be no better than" if lead["value"] > 0 else "is no better than"
