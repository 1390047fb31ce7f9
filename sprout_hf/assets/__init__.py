"""The embedded model and sample data."""

from pathlib import Path

from sprout_hf.errors import SproutError

NANO = "sprout-nano"
# Adapters that stock tools saved name the first folder, so it stays where it was.
NANO_FOLDERS = {1: NANO, 2: f"{NANO}-v2"}
NEWEST_NANO = max(NANO_FOLDERS)
NANO_NAMES = {NANO: NEWEST_NANO} | {f"{NANO}-v{version}": version for version in NANO_FOLDERS}
EXAMPLE_REQUEST = "Write a short story.\nWords: cat, river, brave"  # of the kind that it was trained on
SAMPLE_STORIES = Path(__file__).with_name("sample-stories.txt")
SAMPLE_PLACES = Path(__file__).with_name("sample-places.csv")
SAMPLE_PAIRS = Path(__file__).with_name("sample-pairs.jsonl")
SAMPLE_PROMPTS = Path(__file__).with_name("sample-prompts.jsonl")


def nano_path(version: int = NEWEST_NANO) -> str:
    """The folder of the embedded `sprout-nano`, for `AutoModelForCausalLM.from_pretrained`."""
    if version not in NANO_FOLDERS:
        raise SproutError(f"{NANO} has no version {version!r}, only {' and '.join(map(str, NANO_FOLDERS))}")
    return str(Path(__file__).with_name(NANO_FOLDERS[version]))


def nano_version(name: str | Path) -> int | None:
    """The version that a name or a folder means today, if it is the embedded model's."""
    return (NANO_NAMES | {nano_path(version): version for version in NANO_FOLDERS}).get(str(name))


def stored_nano_version(name: str | None) -> int | None:
    """The version that a name in a file meant: there, only the first has the bare name. It may be another install's."""
    folders = {Path(nano_path(version)).parts[-3:]: version for version in NANO_FOLDERS}
    return (NANO_NAMES | {NANO: 1}).get(name or "") or folders.get(Path(name or "").parts[-3:])


def lasting_name(name: str) -> str:
    """A model's name as files store it: the embedded one's has its version."""
    return f"{NANO}-v{version}" if (version := nano_version(name)) else name
