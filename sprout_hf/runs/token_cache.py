"""Keep tokenized files in the cache of `datasets`, so that the next run on them starts at once."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa
import transformers
from datasets.fingerprint import Hasher

from sprout_hf.data.chat import dated
from sprout_hf.data.mapped import mapped_dataset
from sprout_hf.data.splits import Corpus
from sprout_hf.data.tally import Drop, Tally
from sprout_hf.errors import SproutError
from sprout_hf.outputs import hashes_of, staged_folder
from sprout_hf.runs.tokenized import Tokenized, tokenize
from sprout_hf.storage import read_json, sha256_of, write_json
from sprout_hf.trainers.tokens import Tokenizing

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_ACCOUNT = "account.json"
_SMALLEST_BYTES = 1_000_000  # less is tokenized in about a second
_ENTRIES = 8


def tokenize_once(
    corpus: Corpus, splits: Sequence[str], tokenizing: Tokenizing, limit: int | None, plain_text: bool = False
) -> Tokenized:
    """A cache that cannot be read or written costs only the time."""
    entry = None if limit else _entry(corpus, splits, tokenizing, plain_text)
    if not (result := entry and _load(entry)):
        result = tokenize(corpus, splits, tokenizing, limit, plain_text)
        if entry:
            with suppress(SproutError, OSError):
                _store(result, entry)
    for split, rows in result.rows.items():
        tokenizing.remember(rows, result.tokens[split], split == "train", plain_text)
    return result


def _entry(corpus: Corpus, splits: Sequence[str], tokenizing: Tokenizing, plain_text: bool) -> Path | None:
    """A folder named for all that shapes the result. None where that cannot be known, as for a user's own code."""
    sources, encoder, args = list(chain(*corpus.sources.values())), tokenizing.encoder, tokenizing.args
    files = [source.path for source in sources if source.path and source.path.is_file()]
    homes = {
        type(own).__module__.partition(".")[0] for own in (corpus.options, encoder.weigher, encoder.tokenizer) if own
    }
    knowable = len(files) == len(sources) and homes <= {"sprout_hf", "transformers"}
    if not (knowable and datasets.is_caching_enabled() and sum(own.size for own in sources) >= _SMALLEST_BYTES):
        return None
    names = {split: [source.name for source in own] for split, own in corpus.sources.items()}
    data = (names, list(map(sha256_of, files)), corpus.notes.general, sorted(corpus.excluded))
    reading = (repr(corpus.options), corpus.purpose, corpus.seed, splits, plain_text, args.origin.version_1)
    template = dated(str(encoder.tokenizer.chat_template), args.origin.date)
    encoding = (args.method, tokenizing.limit, tokenizing.rules, Hasher.hash(encoder.tokenizer), template)
    code = (sha256_of(*sorted(_PACKAGE.rglob("*.py"))), transformers.__version__, datasets.__version__)
    return Path(datasets.config.HF_DATASETS_CACHE, "sprout_hf", Hasher.hash(repr((data, reading, encoding, code))))


def _store(result: Tokenized, entry: Path) -> None:
    with staged_folder(entry) as folder:
        for kind in ("rows", "tokens"):
            for split, dataset in getattr(result, kind).items():
                with pa.ipc.new_stream(str(folder / f"{split}.{kind}"), dataset.data.schema) as writer:
                    writer.write_table(dataset.data.table)
        tallies = {
            split: vars(tally) | {"first_drops": list(map(asdict, tally.first_drops.values()))}
            for split, tally in result.tallies.items()
        }
        account = {"tallies": tallies, "drops": list(map(asdict, result.drops)), "notes": result.notes}
        account |= {"hashes": result.hashes, "conflicts": result.conflicts}
        write_json(folder / _ACCOUNT, account | {"files": hashes_of(folder)})
    for unused in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_ENTRIES]:
        shutil.rmtree(unused, ignore_errors=True)


def _load(entry: Path) -> Tokenized | None:
    if not entry.exists():
        return None
    try:
        account = read_json(entry / _ACCOUNT)
        drops = [Drop(**drop) for drop in account["drops"]]
        result = Tokenized({}, drops, account["notes"], account["hashes"], account["conflicts"])
        for split, tally in account["tallies"].items():
            firsts = {drop["reason"]: Drop(**drop) for drop in tally["first_drops"]}
            result.tallies[split] = Tally(**tally | {"reasons": Counter(tally["reasons"]), "first_drops": firsts})
        for name, known in account["files"].items():
            if sha256_of(entry / name) != known:
                raise SproutError(f"{name} is damaged")
            split, kind = name.split(".")
            with (entry / name).open("rb") as file:
                getattr(result, kind)[split] = mapped_dataset(file)
        os.utime(entry)
    except (SproutError, OSError):
        shutil.rmtree(entry, ignore_errors=True)
        return None
    logger.info("Took the tokens from %s.", entry)
    return result
