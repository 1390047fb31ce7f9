"""What a run runs on."""

from contextlib import suppress

import psutil
import torch
from transformers import TrainingArguments

from sprout_hf.loading.devices import cpu_has_bfloat16


def accelerate_launcher() -> psutil.Process | None:
    """The parent process, if it is `accelerate launch`."""
    with suppress(psutil.Error, AttributeError):
        parent = psutil.Process().parent()
        command = " ".join(parent.cmdline()[:4])
        if "accelerate" in command and "launch" in command:
            return parent
    return None


def describe_device(args: TrainingArguments) -> str:
    device = args.device
    if device.type == "cpu":
        name = f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    precision = "bf16" if args.bf16 else "fp16 with loss scaling" if args.fp16 else "float32"
    if args.bf16 and device.type == "cpu" and not cpu_has_bfloat16():
        precision += " (which this CPU emulates: float32 is faster)"
    return ", ".join([name, precision, *[f"{args.world_size} processes"] * (args.world_size > 1)])
