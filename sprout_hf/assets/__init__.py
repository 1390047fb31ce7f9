"""The embedded model and sample data."""

from pathlib import Path

NANO = "sprout-nano"
EXAMPLE_REQUEST = "Write a short story.\nWords: cat, river, brave"  # of the kind that it was trained on
SAMPLE_STORIES = Path(__file__).with_name("sample-stories.txt")
SAMPLE_PAIRS = Path(__file__).with_name("sample-pairs.jsonl")
SAMPLE_PROMPTS = Path(__file__).with_name("sample-prompts.jsonl")


def nano_path() -> str:
    """The folder of the embedded `sprout-nano`, for `AutoModelForCausalLM.from_pretrained`."""
    return str(Path(__file__).with_name(NANO))
