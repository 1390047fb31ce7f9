"""Made-up tickets with tags, which a tiny model learns in seconds."""

import csv
import random
from pathlib import Path

CUES = {"billing": "money", "login": "door", "refund": "back", "shipping": "truck", "warranty": "broken"}
JANUARY, FEBRUARY = ["billing", "login", "refund", "shipping"], ["billing", "refund", "shipping", "warranty"]
FILLERS = ["cat", "dog", "sun", "tree", "ball", "cake", "bird", "fish", "hat", "box", "star", "park"]


def tickets(count, names=JANUARY, seed=0):
    """Each has one to three tags, in any order, and a word for each."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        tags = rng.sample(names, rng.choice([1, 1, 2, 2, 3]))
        words = [*rng.sample(FILLERS, 3), *(CUES[tag] for tag in tags)]
        rows.append(
            {"id": f"T{seed}-{number}", "body": " ".join(words), "lang": rng.choice(["en", "de"]), "tags": tags}
        )
    return rows


def write_csv(path, rows, separator=";"):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {key: separator.join(cell) if isinstance(cell, list) else cell for key, cell in row.items()}
            )
    return Path(path).resolve()


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
