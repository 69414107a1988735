#!/usr/bin/env python3
"""TRL's GRPO, with tokmill as its rollout engine in the same process. It needs trl.

The toy reward is the share of a reply's characters that are the letter e.
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tokmill.trl import Rollout

PROMPTS = ["Once upon a time", "I think that"]
REPLIES, REPLY_TOKENS = 16, 8


def share_of_e(completions: list[str], **_: Any) -> list[float]:
    return [text.count("e") / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=args.steps,
            learning_rate=5e-5,
            lr_scheduler_type="constant",
            per_device_train_batch_size=REPLIES * len(PROMPTS),
            num_generations=REPLIES,
            max_completion_length=REPLY_TOKENS,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            save_strategy="no",
            logging_steps=1,
            report_to="none",
        )
        trainer = GRPOTrainer(
            model=args.model,
            reward_funcs=share_of_e,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            rollout_func=Rollout(args.model, max_model_len=256),
        )
        trainer.train()
    print("rewards:", *(f"{entry['reward']:.3f}" for entry in trainer.state.log_history if "reward" in entry))


if __name__ == "__main__":
    main()
