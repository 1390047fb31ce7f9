"""`SproutInstructBuilder`: the instruct splits as a `datasets` builder, with the rows of `sprout prepare`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
from datasets import Features, List, Value

import sprout_hf
from sprout_hf.data.locations import Sources
from sprout_hf.data.opening import OpenData, open_data
from sprout_hf.data.settings import READER_VERSION
from sprout_hf.data.sources import file_source
from sprout_hf.errors import SproutError
from sprout_hf.loading.models import load_row_tokenizer
from sprout_hf.loading.names import locate
from sprout_hf.storage import sha256_of
from sprout_hf.stories.instructions import FIELDS
from sprout_hf.stories.options import DataOptions
from sprout_hf.tasks.definition.reading import stated_rows
from sprout_hf.tasks.definition.stated import StatedTask
from sprout_hf.tokenization.account import SPLITS, Drop
from sprout_hf.tokenization.rows import Row, UnusableRecord
from sprout_hf.tokenization.sequences import RowTokenizer

_MESSAGES = List({"role": Value("string"), "content": Value("string")})


@dataclass
class InstructConfig(datasets.BuilderConfig):
    """Which stories are read, and how.

    Args:
        hub_id: The dataset to read, unless `data_files` or `data_dir` is given.
        options, model, seed: As for `prepare_dataset`. With a `model`, rows that do not fit its context are dropped.
    """

    hub_id: str | None = None
    options: DataOptions = field(default_factory=DataOptions)
    model: str | None = None
    seed: int = 0

    def create_config_id(self, config_kwargs: dict, custom_features: Features | None = None) -> str:
        """Name the cache after the files' content too. `datasets` alone goes by their paths and times."""
        return super().create_config_id(config_kwargs | {"inputs": self.describe_inputs()}, custom_features)

    def describe_inputs(self) -> str:
        """Return a text that changes with every local file that is read, and with the rules that read them."""
        names = [self.data_dir, self.options.validation, self.options.exclude, self.options.tools, self.options.schema]
        names += [file for files in (self.data_files or {}).values() for file in files]
        if self.model:
            names.append(locate(self.model))
        hashes = []
        for path in (Path(str(name)).expanduser() for name in names if name):
            hashes += [(str(file), sha256_of(file)) for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
        return repr((sprout_hf.__version__, READER_VERSION, hashes))


class SproutInstructBuilder(datasets.GeneratorBasedBuilder):
    """Builds `train` and `validation` splits of story instructions, in TRL's prompt-completion format.

    Its configs are `"TinyStoriesInstruct"`, `"TinyStories"`, whose instructions are derived from the stories, and
    `"local"`, which reads `data_files` or `data_dir`. The keywords `options`, `model` and `seed` are those of
    `prepare_dataset`.

    Example:
        >>> builder = SproutInstructBuilder(config_name="local", data_files="stories.txt", model="sprout-nano")
        >>> builder.download_and_prepare()
        >>> splits = builder.as_dataset()
    """

    BUILDER_CONFIG_CLASS = InstructConfig
    BUILDER_CONFIGS = [
        InstructConfig(
            name="TinyStoriesInstruct",
            description="Stories with the instructions that they came with.",
            hub_id="roneneldan/TinyStoriesInstruct",
        ),
        InstructConfig(
            name="TinyStories",
            description="Stories with instructions that a program derived from them.",
            hub_id="roneneldan/TinyStories",
        ),
        InstructConfig(name="local", description="Your own stories, with or without instructions."),
    ]
    DEFAULT_CONFIG_NAME = "TinyStoriesInstruct"
    config: InstructConfig

    def _info(self) -> datasets.DatasetInfo:
        self._inputs = self.config.describe_inputs()
        return datasets.DatasetInfo(description=self.config.description or "")

    def download_and_prepare(self, *args: object, **kwargs: object) -> None:
        """Build the splits, or find them in the cache. A file that has changed since the constructor is refused."""
        if self.config.describe_inputs() != self._inputs:
            raise SproutError("a file has changed since this builder was made; make a new SproutInstructBuilder")
        super().download_and_prepare(*args, **kwargs)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        config = self.config
        row_tokenizer = load_row_tokenizer(config.model, None) if config.model else None
        data = open_data([self._source()], "any", config.options, row_tokenizer.check if row_tokenizer else None)
        for kind, name in data.kinds.items():
            if kind != "supervised":
                raise SproutError(
                    f"{name} gives {kind} rows, and no instructions; "
                    "if it holds stories, pass options=DataOptions(derive_instructions=True)"
                )
        if self.info.features is None:
            has_stories = any(reading.dataset_format.kind == "text" for reading in data.readings.values())
            story_fields = {name: Value("string") for name in FIELDS if has_stories}
            self.info.features = Features(prompt=_MESSAGES, completion=_MESSAGES, **story_fields)

        generators = []
        for split in ("train", "validation"):
            trial = replace(data, account=copy.deepcopy(data.account))  # so that no row is counted twice
            if next(self._rows(trial, split, row_tokenizer), None):
                inputs = {"data": data, "split": split, "row_tokenizer": row_tokenizer}
                generators.append(datasets.SplitGenerator(split, gen_kwargs=inputs))
            elif data.sources[split]:  # a split that has files must have rows, and any other is left out
                raise trial.no_rows_error(split)
        return generators

    def _generate_examples(
        self, data: OpenData, split: str, row_tokenizer: RowTokenizer | None
    ) -> Iterator[tuple[int, Row]]:
        for number, row in enumerate(self._rows(data, split, row_tokenizer)):
            yield number, dict.fromkeys(self.info.features) | row
        data.account.log_remarks(split)

    def _source(self) -> str | Sources:
        config = self.config
        if not config.data_files:
            name = config.data_dir or config.hub_id
            if not name:
                raise SproutError("the config 'local' needs data_files or data_dir")
            return str(name)
        sources = Sources()
        for key, files in config.data_files.items():
            if key not in SPLITS:
                raise SproutError(f"data_files has the split {key!r}; name them train and validation")
            sources[key].extend(file_source(Path(file), config.options) for file in files)
        return sources

    def _rows(self, data: OpenData, split: str, row_tokenizer: RowTokenizer | None) -> Iterator[Row]:
        for _, record, row in stated_rows(data, StatedTask(self.config.options), [split], seed=self.config.seed):
            is_plain = all(turn.keys() == {"role", "content"} for turn in row["prompt"] + row["completion"])
            if not is_plain or not row.keys() <= self.info.features.keys():
                raise SproutError(
                    f"{record.file}, line {record.line} has more than an instruction and its answer, such as tools; "
                    "use prepare_dataset for such data"
                )
            try:
                if row_tokenizer:
                    row_tokenizer.row(row)
            except UnusableRecord as problem:
                data.account.drop(Drop(split, record.file, record.line, problem.reason, problem.cause))
            else:
                yield row
