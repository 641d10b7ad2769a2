"""Prints a thousand different questions for larger.yaml, each with its answer."""

import itertools
import json
import random

for a, b in random.Random(0).sample(list(itertools.permutations(range(10, 100), 2)), 1000):
    print(json.dumps({"prompt": f"Q: max({a}, {b})?\nA:", "answer": max(a, b)}))
