"""Run the whole data pipeline, as a recipe does."""

from sprout_hf import DataOptions
from sprout_hf.data.opening import open_data
from sprout_hf.data.sources import memory_source
from sprout_hf.tasks.definition.reading import stated_rows
from sprout_hf.tasks.definition.stated import StatedTask


def read_split(data, purpose="any", split="train", **options):
    """Return the rows of a split, and the account of the others. `data` is a name, several names, or rows."""
    names = data if isinstance(data, list) else [data]
    sources = [memory_source(data)] if not names or isinstance(names[0], dict | list) else list(map(str, names))
    options = DataOptions(**options)
    stated, opened = StatedTask(options), open_data(sources, purpose, options)
    return [item.row for item in stated_rows(opened, stated, [split])], opened.account
