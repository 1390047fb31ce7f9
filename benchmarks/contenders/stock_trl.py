"""Stock TRL without activation checkpointing, and in float32 unless asked."""

import argparse
import json
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from reward import variety
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import sprout_hf
from sprout_hf.loading.devices import best_device, gpu_has_bfloat16

METHODS = {"sft": (SFTTrainer, SFTConfig), "dpo": (DPOTrainer, DPOConfig), "orpo": (ORPOTrainer, ORPOConfig)}
METHODS |= {"kto": (KTOTrainer, KTOConfig), "grpo": (GRPOTrainer, GRPOConfig)}


class LogSteps(TrainerCallback):
    seen = 0

    def on_log(self, args, state, control, logs, **kwargs) -> None:
        if "loss" in logs:
            tokens = logs.get("num_tokens", 0) - self.seen
            self.seen += tokens
            with Path(args.output_dir, "metrics.jsonl").open("a") as log:
                print(json.dumps({"tokens": tokens}), file=log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("--method", choices=METHODS, default="sft")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--micro_batch", type=int)
    parser.add_argument("--packing", action="store_true")
    parser.add_argument("--max_completion_length", type=int)
    parser.add_argument("--bf16", action="store_true", help="Mixed precision, with a LoRA's base in bfloat16.")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--drop_in", action="store_true", help="Swap the trainer's class, and nothing else.")
    parser.add_argument("--gpu", action="store_true", help="And bfloat16, if it has that.")
    args = parser.parse_args()
    trainer_class, config_class = METHODS[args.method]
    if args.drop_in:
        trainer_class = getattr(sprout_hf, f"Sprout{trainer_class.__name__}")
    micro_batch = args.micro_batch or args.batch
    config = config_class(
        output_dir=args.out,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=args.batch // micro_batch,
        num_train_epochs=1,
        **{"max_completion_length": args.max_completion_length}
        if args.method == "grpo"
        else {"max_length": 512 if args.packing or args.method == "kto" else 1024},
        use_cpu=not args.gpu,
        bf16=args.bf16 or (args.gpu and gpu_has_bfloat16(best_device())),
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        **{"packing": True} if args.packing else {},
    )
    trainer = trainer_class(
        model=AutoModelForCausalLM.from_pretrained(
            args.model, dtype="bfloat16" if args.bf16 and args.lora else "float32"
        ),
        args=config,
        processing_class=AutoTokenizer.from_pretrained(args.model),
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(args.data).read_text().splitlines()]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if args.lora else None,
        callbacks=[LogSteps()],
        **{"reward_funcs": variety} if args.method == "grpo" else {},
    )
    Path(args.out, "run.json").touch()
    trainer.train()


if __name__ == "__main__":
    main()
