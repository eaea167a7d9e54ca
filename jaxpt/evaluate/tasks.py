"""Benchmarks by name or file: opened and checked once, then scored as often as is wanted.

All that a benchmark asks of a model is how likely it finds each answer after its context.
"""

import codecs
import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from posixpath import basename
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson

from jaxpt.corpus.files import Input, decompressed, open_stored, read_blocks
from jaxpt.corpus.readers import encoding_fault
from jaxpt.devices import hosts
from jaxpt.errors import UserError
from jaxpt.evaluate.scoring import BatchShape, Piece, predict_pieces, tight_order
from jaxpt.infer import Model, latest
from jaxpt.runs.metrics import basis_of, benchmark_scores, error_key
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import is_local, locate
from jaxpt.tokenizer import Tokenizer

NEEDS_CAUSAL = "benchmarks score a text from left to right, which a masked model cannot do."
_FORM = 'Each line is like {"query": "2 + 2 =", "choices": ["3", "4"], "gold": 1}.'
_LENGTH_MULTIPLE, _TOKENS_AT_ONCE = 256, 1024

Results = dict[str, dict[str, Any]]
"""Each task's metrics, by its name. A metric's standard error is `NAME_stderr`."""


class Request(NamedTuple):
    context: str
    answer: str


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each of the answer's tokens is the likeliest."""


class Task(Protocol):
    names: list[str]
    """Of its results. A group has its members' too."""
    requests: list[Request]
    basis: str
    """Stands for what is asked."""

    def metrics(self, likelihoods: Sequence[Likelihood]) -> Results: ...


def open_tasks(specs: Sequence[str], limit: int | None) -> list[Task]:
    """Each is one of lm-eval's names, its task YAML, or a JSON Lines file of choices."""
    tasks, givers = [], dict[str, str]()
    for spec in dict.fromkeys(specs):
        tasks.append(task := _open_task(spec, limit))
        for name in task.names:
            if givers.setdefault(name, spec) != spec:
                raise UserError(
                    f"{givers[name]} and {spec} both give a task named {name}. "
                    "Rename a file, or leave one out."
                )
    return tasks


def _open_task(spec: str, limit: int | None) -> Task:
    file = Input(without_secrets(spec), path := locate(spec), size=0, chosen=True)
    name, is_yaml = basename(file.stem), file.suffix in (".yaml", ".yml")
    if not (is_yaml or file.named_format or "/" in spec or path.is_file()):
        return _harness(spec)(spec, None, limit)
    if not path.is_file():
        raise UserError(f"{spec}: no such file. A task is a JSONL or YAML file, or lm-eval's name.")
    if not is_yaml:
        return _ChoicesTask(name, file._replace(size=path.stat().st_size), limit)
    if not is_local(path):
        raise UserError(f"{spec}: lm-eval reads only local task files. Copy it to this machine.")
    return _harness(spec)(name, Path(path.path), limit)


def _harness(spec: str) -> Any:
    # Or `datasets` would tell its makers' server of each local file that it opens.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ["DISABLE_MULTIPROC"] = "1"  # Or lm-eval would fork, which JAX does not survive.
    try:
        from jaxpt.evaluate.harness import HarnessTask
    except ImportError as error:
        raise UserError(
            f"{spec}: a task that is no JSONL file needs lm-eval ({error}). "
            "Install jaxpt with its eval extra."
        ) from None
    return HarnessTask


class Benchmarks:
    """The first host has the tasks and computes their metrics. Every host scores its share."""

    def __init__(self, tasks: Sequence[Task], tokenizer: Tokenizer, window: int):
        """Every host must call this. The others give no tasks."""
        self._tasks, self._window = tasks, window
        with hosts.together():
            requests = [request for task in tasks for request in task.requests]
            encoded = encode(requests, tokenizer, window)
        self._encoded: Encoded = hosts.broadcast(encoded)
        bases = {name: task.basis for task in tasks for name in task.names}
        self.bases: dict[str, str] = hosts.broadcast(bases)
        if encoded.cut:
            log.warning(
                "%d of the benchmarks' %d texts are longer than the window of %d tokens, so the "
                "model does not see their start.",
                encoded.cut,
                encoded.requests,
                window,
            )

    def __call__(self, model: Model, batch_size: int | None = None) -> Results:
        """A run gives the size of its batches. Otherwise they are as short as the texts allow."""
        shape = (batch_size, self._window) if batch_size else self._least_shape()
        left, results = likelihoods(model, self._encoded, shape), Results()
        with hosts.together():
            for task in self._tasks:
                results |= task.metrics(left[: len(task.requests)])
                left = left[len(task.requests) :]
        return hosts.broadcast({name: _never_certain(own) for name, own in results.items()})

    def _least_shape(self) -> BatchShape:
        longest = max((piece.size for piece in self._encoded.pieces), default=1)
        length = min(self._window, math.ceil(longest / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        return max(1, _TOKENS_AT_ONCE // length), length


def in_words(metrics: dict[str, Any]) -> str:
    """Each score with its standard error."""
    scores = ", ".join(f"{key} {score}" for key, score in benchmark_scores(metrics).items())
    if not (count := metrics.get("items")):
        return scores
    return f"{scores} ({count:,} {'item' if count == 1 else 'items'})"


def _never_certain(metrics: dict[str, Any]) -> dict[str, Any]:
    """Items that are all right, or all wrong, have no spread, yet prove no accuracy of 1 or 0.

    Their error is Agresti and Coull's: that of two more right answers and two more wrong ones.
    """
    count = (metrics.get("items") or 0) + 4
    error = math.sqrt(2 / count * (1 - 2 / count) / count)
    extreme = (error_key(key) for key, value in metrics.items() if value in (0, 1))
    return metrics | {key: error for key in extreme if metrics.get(key) == 0}


class _Item(NamedTuple):
    query: str
    choices: list[str]
    gold: int


class _ChoicesTask:
    """A multiple-choice benchmark in a JSON Lines file of `{query, choices, gold}`."""

    def __init__(self, name: str, file: Input, limit: int | None):
        """The whole file is checked, though only the first `limit` items are asked."""
        self.names, self._items = [name], list(_items(file))[:limit]
        if not self._items:
            raise UserError(f"{file.name}: has no items. {_FORM}")
        self.requests = [
            Request(item.query, f" {choice}") for item in self._items for choice in item.choices
        ]
        self.basis = basis_of(self._items)

    def metrics(self, likelihoods: Sequence[Likelihood]) -> Results:
        """`acc` takes the likeliest choice, and `acc_norm` the likeliest for each character."""
        left, right = iter(likelihoods), []
        for item in self._items:
            scores = np.array([next(left).log_probability for _ in item.choices])
            per_character = scores / [len(choice) for choice in item.choices]
            right.append([each.argmax() == item.gold for each in (scores, per_character)])
        count = len(right)
        metrics: dict[str, Any] = {"items": count}
        for name, share in zip(("acc", "acc_norm"), np.mean(right, 0).tolist(), strict=True):
            error = math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
            metrics |= {name: share, f"{name}_stderr": error}
        return {self.names[0]: metrics}


def _items(file: Input) -> Iterator[_Item]:
    with open_stored(file) as stored, decompressed(file, stored) as stream:
        for content, first_line, _ in read_blocks(file.name, stream, "line", 1, None):
            for line, record in enumerate(content.splitlines(), first_line):
                if record := record.removeprefix(codecs.BOM_UTF8).rstrip():
                    try:
                        yield _item(record)
                    except ValueError as error:
                        raise UserError(f"{file.name}:{line}: {error}") from None


def _item(record: bytes) -> _Item:
    try:
        keys = orjson.loads(record)
    except orjson.JSONDecodeError as error:
        fault = encoding_fault(record) or f"invalid JSON at column {error.colno}: {error.msg}"
        raise ValueError(f"{fault}. {_FORM}") from None
    if not isinstance(keys, dict):
        raise ValueError(f"this is not a JSON object. {_FORM}")
    if missing := [key for key in _Item._fields if key not in keys]:
        raise ValueError(f'there is no "{missing[0]}" among {reprlib.repr(list(keys))}. {_FORM}')

    def wrong(key: str, wanted: str) -> ValueError:
        return ValueError(f'"{key}" is {reprlib.repr(keys[key])}. Make it {wanted}.')

    query, choices, gold = (keys[key] for key in _Item._fields)
    if not isinstance(query, str):
        raise wrong("query", "a string")
    is_list = isinstance(choices, list) and len(choices) > 1
    if not (is_list and all(choice and isinstance(choice, str) for choice in choices)):
        raise wrong("choices", "a list of two or more strings, none of them empty")
    if isinstance(gold, bool) or gold not in range(len(choices)):
        raise wrong("gold", f"the number of the right choice, from 0 to {len(choices) - 1}")
    return _Item(query, choices, int(gold))


class Encoded(NamedTuple):
    """Requests as pieces of at most a window's length."""

    pieces: list[Piece]
    owners: list[list[int]]
    """For each target of each piece, the number of its request."""
    requests: int
    cut: int
    """How many requests are longer than the window."""


def encode(requests: Sequence[Request], tokenizer: Tokenizer, window: int) -> Encoded:
    """Requests with the same inputs, such as an item's one-token answers, share a piece."""
    pieces: list[Piece] = []
    owners: list[list[int]] = []
    by_inputs: dict[bytes, int] = {}
    cut = 0
    for number, (context, answer) in enumerate(_split_ids(requests, tokenizer)):
        cut += len(context) + len(answer) - 1 > window
        for new in _windows(context, answer, tokenizer, window):
            at = by_inputs.get(new.inputs.tobytes())
            if at is None or len(owners[at]) + len(new.targets) > window:
                at = by_inputs[new.inputs.tobytes()] = len(pieces)
                pieces.append(new)
                owners.append([])
            else:
                positions = np.append(pieces[at].positions, new.positions)
                targets = np.append(pieces[at].targets, new.targets)
                pieces[at] = Piece(new.inputs, positions, targets)
            owners[at] += [number] * len(new.targets)
    return Encoded(pieces, owners, len(requests), cut)


def likelihoods(model: Model, encoded: Encoded, shape: BatchShape) -> list[Likelihood]:
    order = tight_order(encoded.pieces, shape[1])
    sums, is_greedy = np.zeros(encoded.requests), np.ones(encoded.requests, bool)
    results = predict_pieces(model, (encoded.pieces[number] for number in order), shape)
    for number, (_, result) in zip(order, results, strict=True):
        np.add.at(sums, encoded.owners[number], result.log_probabilities)
        np.logical_and.at(is_greedy, encoded.owners[number], result.is_likeliest)
    if not np.isfinite(sums).all():  # Or the first choice would always win, and pass for a score.
        raise UserError("The model's outputs are not finite, so it has no benchmark scores.")
    return list(map(Likelihood, sums.tolist(), is_greedy.tolist()))


def _split_ids(
    requests: Sequence[Request], tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of each context and answer, as lm-eval finds them.

    An answer that is encoded alone may gain a space token, so its ids are those that it adds to the
    context's. Spaces that end the context belong to the answer's first token.

    Where a token spans the join, scoring starts with that token. It does so for all of an item's
    choices, which come one after another, so that each score covers the same text of the context.
    """
    stripped = [request.context.rstrip() for request in requests]
    distinct = list(dict.fromkeys(stripped))
    contexts = dict(zip(distinct, tokenizer.encode_batch(distinct), strict=True))
    wholes = tokenizer.encode_batch([request.context + request.answer for request in requests])
    begin = [] if tokenizer.begin is None else [tokenizer.begin]
    encoded = zip(stripped, requests, wholes, strict=True)
    for text, choices in groupby(encoded, lambda each: each[0]):
        context, texts = np.asarray(contexts[text]).tolist(), []
        for _, request, ids in choices:
            whole = np.asarray(ids).tolist()
            texts.append(whole)
            context = _common_start(context, whole[:-1] if request.answer else whole)
        for whole in texts:
            yield begin + context or [tokenizer.end], whole[len(context) :]


def _common_start(ids: list[int], others: list[int]) -> list[int]:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(ids, others, strict=False))
    return [token for token, _ in same]


def _windows(
    context: list[int], answer: list[int], tokenizer: Tokenizer, window: int
) -> Iterator[Piece]:
    """A long context loses its start. An answer that is too long by itself takes several."""
    ids, at = context + answer, len(context)
    while at < len(ids):
        stop = min(len(ids), max(window + 1, at + window - (tokenizer.begin is not None)))
        inputs = np.array(latest(ids[: stop - 1], window, tokenizer), np.int32)
        targets = np.array(ids[at:stop], np.int32)
        yield Piece(inputs, np.arange(len(inputs) - len(targets), len(inputs)), targets)
        at = stop
