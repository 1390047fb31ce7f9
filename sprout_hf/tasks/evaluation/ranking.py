"""Rank the models of a report, and find the settings in which their runs differ."""

import math
from collections.abc import Sequence

from sprout_hf.loading.names import RUN_FILE, load_record
from sprout_hf.storage import Json
from sprout_hf.trainers.recorded_settings import is_hashed

_MOST_SETTINGS = 8


def ranking(results: Sequence[Json], main_score: str) -> list[int]:
    """Return the indices of the models, best first. The loss on the answers breaks a tie, and then the later wins."""

    def standing(index: int) -> tuple[float, float, int]:
        scores = results[index]["scores"]
        return (scores.get(main_score) or {}).get("value", -math.inf), -scores.get("instruction_loss", math.inf), index

    return sorted(range(len(results)), key=standing, reverse=True)


def run_settings(model: str) -> Json:
    """Return what the model's run was given, under the names of its flags, or nothing if it is no run."""
    record = load_record(model, RUN_FILE)
    if not record:
        return {}
    given = {"method": record["method"], "model_name_or_path": record["base_model"]}
    return given | {"dataset_name": record["data"]["name"]} | record["settings"]


def differing_settings(runs: Sequence[Json]) -> list[Json]:
    """Return for each run its value of every setting in which they differ."""
    trained = [settings for settings in runs if settings]
    shared = [name for name in (trained[0] if trained else ()) if all(name in settings for settings in trained)]
    names = [name for name in shared if any(settings[name] != trained[0][name] for settings in trained)]
    names = [name for name in names if not any(is_hashed(settings[name]) for settings in trained)][:_MOST_SETTINGS]
    return [{name: settings[name] for name in names} if settings else {} for settings in runs]
