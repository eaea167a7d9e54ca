"""A small benchmark, and its scores by the definition: one whole forward pass for each answer."""

import json
import random

import numpy as np
from scipy.special import log_softmax
from scipy.stats import sem

from tests import toy


def items(count=12, seed=0):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(toy.WORDS, k=rng.randint(1, most)))

    return [
        {"query": words(4), "choices": [words(3) for _ in range(2 + n % 3)], "gold": n % 2}
        for n in range(count)
    ]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def log_probabilities(model, context, answer):
    """Of each of the answer's ids, and whether all are the likeliest."""
    ids = [*context, *answer[:-1]]
    logits = model.logits(ids + [0] * (32 - len(ids)))[len(context) - 1 : len(ids)]
    own = log_softmax(logits.astype(np.float64), -1)[np.arange(len(answer)), answer]
    return own, list(logits.argmax(-1)) == list(answer)


def metrics(model, lines):
    """For a tokenizer that begins each text, and starts a token at each space."""
    encode, right = model.tokenizer.encode, {"acc": [], "acc_norm": []}
    for line in lines:
        context, choices = [model.tokenizer.begin, *encode(line["query"])], line["choices"]
        answers = [encode(f"{line['query']} {each}")[len(context) - 1 :] for each in choices]
        scores = np.array([log_probabilities(model, context, ids)[0].sum() for ids in answers])
        right["acc"].append(scores.argmax() == line["gold"])
        right["acc_norm"].append((scores / list(map(len, choices))).argmax() == line["gold"])
    return (
        {"items": len(lines)}
        | {name: np.mean(each) for name, each in right.items()}
        | {f"{name}_stderr": error(each) for name, each in right.items()}
    )


def error(right):
    """Where all agree, that of a sample with two more of each kind."""
    if len(set(right)) == 1:
        return sem(np.array([*right, 0, 0, 1, 1], float), ddof=0)
    return sem(np.array(right, float))
