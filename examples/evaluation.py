#!/usr/bin/env python3
"""lm-eval with the model `tokmill`, on a small task of its own or on lm-eval's. It needs lm-eval."""

import argparse

import lm_eval
from datasets import Dataset, DatasetDict
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import tokmill.lm_eval  # noqa: F401 (it registers the model)

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Bhutan": "Thimphu"}
ROWS = [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)]
TASK = {
    "task": "capitals",
    "output_type": "multiple_choice",
    "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(ROWS)),
    "test_split": "test",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": list(CAPITALS.values()),
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--tasks", nargs="+", help="lm-eval's own, such as gsm8k")
    args = parser.parse_args()
    manager = TaskManager(include_defaults=bool(args.tasks))
    results = lm_eval.simple_evaluate("tokmill", {"pretrained": args.model}, args.tasks or [TASK], task_manager=manager)
    print(make_table(results))


if __name__ == "__main__":
    main()
