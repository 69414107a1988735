"""lm-eval gives the same scores through the server as through transformers."""

import pytest

lm_eval = pytest.importorskip("lm_eval")
datasets = pytest.importorskip("datasets")
TaskManager = pytest.importorskip("lm_eval.tasks").TaskManager

# The first choice is the right one. The model gets some wrong, so no score is trivially perfect.
QUESTIONS = [
    ("The capital of France is", ["Paris", "New York", "a fish"]),
    ("Water is made of hydrogen and", ["oxygen", "iron", "carbon dioxide"]),
    ("The opposite of hot is", ["cold", "boiling hot", "green"]),
    ("1, 2, 3, 4,", ["5, 6", "9, 1", "five"]),
    ("The capital of Bhutan is", ["Thimphu", "the city", "London"]),
    ("Seventeen times three is", ["fifty-one", "twenty", "a number"]),
    ("Café au lait is coffee with", ["milk", "lemon 🍋", "salt"]),
    ("The largest moon of Neptune is", ["Triton", "the Moon", "called"]),
]


def task(kind, metrics, **fields):
    rows = [{"question": text, "choices": choices, "answer": choices[0]} for text, choices in QUESTIONS]
    return {
        "task": kind,
        "output_type": kind,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "doc_to_text": "{{question}}",
        "metric_list": [{"metric": metric} for metric in metrics],
    } | fields


def evaluate(back_end, **arguments):
    generation = {"until": [".", ",", "\n"], "do_sample": False, "max_gen_toks": 4}
    tasks = [
        task("multiple_choice", ["acc", "acc_norm"], doc_to_choice="choices", doc_to_target=0),
        task("loglikelihood", ["acc", "perplexity"], doc_to_target=" {{answer}}"),
        task("loglikelihood_rolling", ["byte_perplexity"], doc_to_text="", doc_to_target="{{question}} {{answer}}."),
        task("generate_until", ["exact_match"], doc_to_target=" {{answer}}", generation_kwargs=generation),
    ]
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(back_end, arguments, tasks, batch_size=8, bootstrap_iters=0, task_manager=manager)
    scores = {(name, key): score for name, row in results["results"].items() for key, score in row.items()}
    return {key: score for key, score in scores.items() if key[1].endswith(",none") and "stderr" not in key[1]}


def test_local_completions_gives_the_scores_of_the_hf_back_end(smollm):
    ours = evaluate("local-completions", model=smollm.model, base_url=smollm.url + "/v1/completions", max_retries=1)
    theirs = evaluate("hf", pretrained=smollm.model, dtype="float32", device="cpu")
    print(ours, theirs, sep="\n")
    assert len(ours) == 6 and 0 < theirs["multiple_choice", "acc,none"] < 1
    # Accuracies are equal. A perplexity may move by bf16's rounding: 0.02 in the mean logprob.
    assert ours == {key: pytest.approx(score, rel=0.02 * ("perplexity" in key[1])) for key, score in theirs.items()}
