#!/usr/bin/env python3
"""Print varied prompts for train_head.py, a JSON string on each line, made from templates and the given files.

Python files give functions to write, explain and finish.  Other text gives passages, and nouns to write about.
No prompt has a subject of drafts.py's, so that those stay fresh.

    head_prompts.py bierce.txt /usr/lib/python3.11/*.py > prompts.jsonl
"""

import argparse
import ast
import json
import random
import re
from collections import Counter
from pathlib import Path

from drafts import JOBS, TOPICS

# A name in braces stands for one of its choices, which `|` or a line's end separates.
CHOICES = {
    "prompt": "{prose}|{prose}|{prose}|{question}|{question}|{program}|{program}|{program}|{on_passage}|{on_code}",
    "prose": """{write} {form} about {subject}.|{write} {form} about {subject} and {subject}.
        {write} {form} about {person} who {event}.|{write} {form} about {subject}, for {person}.
        I am {person}. {write} {form} on {subject}.|Tell me a story about {person} and {thing}.
        Describe {thing} in {place}.|Imagine that you are {person} in {place}. What happens next?""",
    "question": """What is {field}?|Explain {field} to {person}.|Why does {field} matter?|How do I {goal}?
        What are the pros and cons of {field}?|Give me some tips to {goal}.|Make a plan for {person} to {goal}.
        What is the difference between {field} and {field}?|Tell me about {subject}.|What should I see in {place}?
        What is the history of {subject}?|List five facts about {subject}.|How does {field} affect {field}?""",
    "program": """{write} a {language} function that {job}.|{write} a {language} program that {job}.
        {write} a function in {language} that {job}, with an example.|I need {language} code that {job}.
        Implement {structure} in {language}.|{write} a {language} class for {structure}.
        {write} a Python class that represents a {noun}.|{write} unit tests for a function that {job}.
        {write} a {language} function that {job} and then {job}.""",
    "on_passage": """Summarize this:\\n\\n{passage}|Rewrite this in plain English:\\n\\n{passage}
        What does this mean?\\n\\n{passage}|Continue this text:\\n\\n{passage}|{passage}""",
    "on_code": """Explain this code:\\n\\n```python\\n{code}\\n```|Improve this function:\\n\\n```python\\n{code}\\n```
        Write a Python function for this: {summary}|Implement this in Python. {summary}""",
    "write": "Write|Write|Write|Please write|Can you write|Create|Give me",
    "form": """a story|a short story|a poem|an essay|a letter|an email|a blog post|a speech|a dialogue|a fairy tale
        a news article|a product review|a journal entry|a paragraph|a report|an advertisement|a scene|a fable""",
    "subject": "{thing}|{thing}|{thing}|{field}|{field}|{place}|{person}",
    "thing": "a {noun}|the {noun}|the {adjective} {noun}|my {adjective} {noun}",
    "adjective": """old|new|lost|last|quiet|broken|hidden|strange|little|golden|empty|famous|distant|forgotten|wild
        secret|frozen|busy|dark|perfect""",
    "person": """a child|a teacher|a doctor|a farmer|a student|an engineer|a sailor|a queen|a detective|a chef|a robot
        a painter|a soldier|a scientist|an old man|a young woman|a manager|a tourist|a musician|a cat|a dog|a dragon""",
    "event": """finds {thing}|loses {thing}|travels to {place}|meets {person}|wants to {goal}|builds {thing}
        is afraid of {thing}|studies {field}""",
    "place": """Paris|Japan|Egypt|Brazil|India|New York|ancient Rome|the desert|a forest|a small village|the ocean
        the mountains|a hospital|a school|a castle|a big city|outer space|a library|a garden|an island|a factory""",
    "field": """climate change|democracy|photosynthesis|inflation|machine learning|evolution|gravity|remote work|sleep
        nutrition|social media|renewable energy|jazz|the internet|vaccination|friendship|education|the stock exchange
        electricity|philosophy|the Renaissance|public transport|meditation|genetics|leadership|football|recycling
        statistics|cybersecurity|agriculture|poetry|the immune system|taxation|calculus|cloud computing|art|law""",
    "goal": """learn a language|save money|bake bread|run a marathon|find a job|grow tomatoes|sleep better|fix a bike
        start a business|write a novel|learn {language}|visit {place}|make friends|cook pasta|study {field}""",
    "language": "Python|Python|Python|Python|Python|Python|Python|JavaScript|Java|C++",
    "job": """{finds} {property} {collection}|{finds} {property} {collection}|{changes} {collection}
        {changes} {collection}|checks whether {test}|{chore}""",
    "finds": "finds|returns|computes|prints",
    "property": """the largest item in|the smallest item in|the sum of|the average of|the length of|the median of
        the most common item in|the duplicates in|the second largest item in|the product of|the even numbers in
        the index of a value in|the longest run in|all pairs in|the first unique item in|all permutations of""",
    "changes": "reverses|sorts|rotates|shuffles|filters|splits|copies|validates|compresses|removes duplicates from",
    "collection": """a list|a list of integers|an array|a string|a dictionary|a matrix|a binary tree|a linked list
        a list of words|a tuple|a set|a CSV file|a list of {noun} records""",
    "test": """a number is even|a year is a leap year|two words are anagrams|an email address is valid|a file exists
        a list is sorted|a graph has a cycle|a password is strong|a number is a perfect square|a string is empty""",
    "chore": """computes a factorial|generates Fibonacci numbers|reads a JSON file|downloads a web page|parses a date
        does a binary search|finds the greatest common divisor|multiplies two matrices|plays a guessing game
        converts a number to binary|computes the area of a circle|renames the files in a folder|queries a database
        finds the shortest path in a graph|rolls dice|computes compound interest|sends an email|plots a histogram""",
    "structure": """a stack|a queue|a linked list|a binary search tree|a hash table|a heap|an LRU cache|a trie|a graph
        quicksort|bubble sort|depth-first search|a bank account|a shopping cart|a calculator|a to-do list|a timer""",
}
# In characters, so that a reply has room.
LONGEST = 320


def from_python(source: str) -> tuple[list[str], list[str]]:
    """Its short functions, and the first line of each function's docstring."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    code = [text for text in map(ast.unparse, functions) if 80 < len(text) < LONGEST]
    summaries = [(ast.get_docstring(node) or "").partition("\n")[0] for node in functions]
    return code, [line for line in summaries if len(line) > 25 and line.endswith(".")]


def from_prose(text: str) -> tuple[list[str], list[str]]:
    """Its sentences, and the words that end a phrase after an article more than once."""
    text = " ".join(text.split())
    sentences = [sentence for sentence in re.split(r"(?<=[.?!]) ", text) if 80 < len(sentence) < LONGEST]
    nouns = Counter(re.findall(r"\b(?:an?|the) ([a-z]{3,})(?=[.,;]| of\b)", text))
    return sentences, [noun for noun, count in nouns.items() if count > 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="at least one of Python and one of prose")
    parser.add_argument("--count", type=int, default=40_000, help="default: %(default)s")
    args = parser.parse_args()
    found: dict[str, list[str]] = {"code": [], "summary": [], "passage": [], "noun": []}
    for path in args.files:
        read, names = (from_python, ["code", "summary"]) if path.suffix == ".py" else (from_prose, ["passage", "noun"])
        for name, texts in zip(names, read(path.read_text("utf-8-sig", "replace")), strict=True):
            found[name] += texts
    if missing := [name for name, texts in found.items() if not texts]:
        parser.error(f"the files give no {' and no '.join(missing)}; give both Python and prose")
    choices = {name: re.split(r"\||\n +", text) for name, text in CHOICES.items()}
    rng = random.Random(0)

    def fill(name: str) -> str:
        if name in found:
            return rng.choice(found[name])
        return re.sub(r"{(\w+)}", lambda match: fill(match[1]), rng.choice(choices[name]).replace("\\n", "\n"))

    is_taken = re.compile("|".join(rf"\b{subject.split()[-1]}" for subject in TOPICS + JOBS), re.IGNORECASE).search
    prompts: dict[str, None] = {}
    while len(prompts) < args.count:
        if not is_taken(prompt := fill("prompt")):
            prompts[prompt] = None
    print(*map(json.dumps, prompts), sep="\n")


if __name__ == "__main__":
    main()
