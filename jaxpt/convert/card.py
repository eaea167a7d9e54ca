"""The model card of a Hugging Face export: what the model is, how it was made, and how it scores.

It is made to be handed on. So it is written from chosen facts, never from the whole config: only
what is on the Hub is named, and no part of any path is. Its scores and samples are those that the
run logged, so the model is not run. Users' and the model's text goes through `_text` or `_block`.
"""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from upath import UPath

from jaxpt.config.training import GIVEN_OPTIMIZER
from jaxpt.config.yaml_file import parse_yaml, to_yaml
from jaxpt.convert.hf_weights import Pretrained
from jaxpt.data.mixture import Mixture
from jaxpt.errors import UserError
from jaxpt.model.network import Network
from jaxpt.runs.folder import RunDir
from jaxpt.runs.metrics import Line, benchmark_scores, held_out_losses, own_evaluations
from jaxpt.system.console import count, duration, log, printable, prose_for_sharing
from jaxpt.tokenizer.huggingface import TransformersFiles, commits_of

CARD, CURVE = "README.md", "loss.svg"

_HUB = "https://huggingface.co"
_DATASET = re.compile(r"hf://datasets/(\w[\w.-]*(?:/\w[\w.-]*)?)")
_PARTS = re.compile(r"\s*(?:---\s*?\n(?P<metadata>.*?)^---\s*?$)?(?P<text>.*)", re.S | re.M)
_MOST_SAMPLES = 8
_LINE_LENGTH = 80  # A browser does not fold a block's lines.

_OF_CONVERSATIONS = (
    "In conversations, only the assistant's turns are trained on and scored. The tokens read "
    "include the other turns, and any padding."
)
_OF_A_NEW_HEAD = "The model that it came from had no masked-LM head, so its own began at random."
_OF_MASKED_SCORES = " They are of masked tokens only, so they do not compare with a causal model's."

_Row = tuple[str, ...]

_GENERATE = """\
from transformers import pipeline

generate = pipeline("text-generation", model={name})
print(generate("Once upon a time", max_new_tokens=20)[0]["generated_text"])"""
_CHAT = """\
from transformers import pipeline

chat = pipeline("text-generation", model={name})
messages = [{{"role": "user", "content": "Hello!"}}]
print(chat(messages, max_new_tokens=20)[0]["generated_text"][-1]["content"])"""
_FILL = """\
from transformers import pipeline

fill = pipeline("fill-mask", model={name})
print(fill(f"A {{fill.tokenizer.mask_token}} day.")[0]["sequence"])"""


def model_card(model: Pretrained, folder: UPath, name: str) -> dict[str, str]:
    """The card's files, for the export in `folder`, which transformers is to load by `name`."""
    exported = TransformersFiles.read(folder)
    network = Network(model.config, model.tokenizer.vocab_size)
    training = _training_of(model)
    if not model.config.causal:
        kind, usage = "masked language model", _FILL
    elif model.tokenizer.chat_day:
        kind, usage = "chat model", _CHAT
    else:
        kind, usage = "causal language model", _GENERATE
    ways = [_block(usage.format(name=json.dumps(name, ensure_ascii=False)), "python")]
    if usage is _GENERATE and exported.settings.get("chat_template"):  # Many base models have one.
        ways.append("It has a chat template, so the pipeline also takes a list of messages.")

    base = training.base if training else _hub_name(model.name, commits_of([model.name]))
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation" if model.config.causal else "fill-mask",
        "tags": ["jaxpt"],  # The Hub adds `conversational` where it finds a chat template.
        "base_model": base,
        "datasets": training.datasets if training else None,
    }
    source = f" from {_link(base)}, whose card has its data, scores and licence" if base else ""
    origin = training.origin() if training else f"It was converted with jaxpt{source}."
    parts = [
        f"---\n{to_yaml({key: value for key, value in metadata.items() if value})}---",
        f"# {_text(name.rpartition('/')[2])}",
        f"A {kind} with {count(network.parameters)} parameters. {origin}",
        "## How to load it",
        *ways,
        "## Shape",
        _table(("Property", "Value"), _shape(network, exported.config)),
        *(training.sections() if training else ()),
    ]
    card = {CARD: "\n\n".join(parts) + "\n"}
    return card | ({CURVE: training.curve} if training and training.curve else {})


def signature(card: str) -> dict[str, Any]:
    """By which a later export can tell what has been edited."""
    metadata, text = _split(card)
    return {"metadata": metadata, "text": xxhash.xxh3_64_hexdigest(" ".join(text.split()).encode())}


def in_place_of(old: str, as_written: dict[str, Any], new: str) -> str | None:
    """`new`, with the metadata that the user gave `old`, such as a licence.

    None if its text is the user's too. `as_written` is the signature of the last card, or empty.
    """
    try:
        found = signature(old)
    except UserError:
        return None
    if found["text"] not in (as_written.get("text"), signature("")["text"]):
        return None
    before, (metadata, text) = as_written.get("metadata", {}), _split(new)
    given = {key: value for key, value in found["metadata"].items() if before.get(key) != value}
    return f"---\n{to_yaml(metadata | given)}---{text}"


def _split(card: str) -> tuple[dict[str, Any], str]:
    parts = _PARTS.match(card)
    assert parts, "any text matches"
    metadata = parse_yaml(parts["metadata"] or "", CARD).value or {}
    return (metadata, parts["text"]) if isinstance(metadata, dict) else ({}, card)


def _shape(network: Network, exported: dict[str, Any]) -> Iterator[_Row]:
    config = network.config
    yield "Architecture", f"`{exported['architectures'][0]}`"
    yield "Parameters", f"{network.parameters:,}"
    if experts := config.experts:
        yield "Parameters for each token", f"{network.active_parameters:,}"
        yield "Experts", f"{experts.count}, with {experts.active} for each token"
    mixers = dict.fromkeys(layer.mixer for layer in config.layer_specs)
    kinds = "" if set(mixers) == {"attention"} else f", of {' and '.join(mixers)}"
    yield "Layers", f"{config.layers}{kinds}"
    yield "Width", f"{config.width:,}"
    grouped = f"{config.heads}, with {config.kv_heads} for keys and values"
    yield "Attention heads", grouped if config.kv_heads < config.heads else f"{config.heads}"
    yield "Context", f"{config.max_positions:,} tokens"
    yield "Vocabulary", f"{network.vocab_size:,} tokens"
    yield "Weights", exported["dtype"]


def _training_of(model: Pretrained) -> "_Training | None":
    """No fault in a run's log stands between its weights and their export."""
    if model.run and model.step:
        try:
            return _Training(model.run, model.step, model.averaged, bool(model.tokenizer.chat_day))
        except UserError as error:
            log.warning("the card says nothing of the training: %s", error)
    return None


class _Training:
    """What a run's folder says of it, up to the exported step."""

    def __init__(self, run: RunDir, step: int, averaged: Sequence[int], may_chat: bool):
        from jaxpt.report import read_histories  # matplotlib takes a moment to import.

        self._step, self._averaged, self._may_chat = step, averaged, may_chat
        self._config, self._record, self._timeline = run.config(), run.record(), run.timeline()
        (self._history,) = read_histories([run])
        evaluations = own_evaluations(run, run.metrics())
        self._evaluations = [line for line in evaluations if line["step"] <= step]
        mixture = Mixture(self._config.data.weights_by_stage(), self._timeline)
        self._tokens_read = +mixture.tokens_used(step)
        self.base = (run.base_model() or "").partition("@")[0]
        sources = self._config.data.sources
        found = (_DATASET.match(sources[name].path) for name in self._tokens_read)
        self.datasets = sorted({each[1] for each in found if each})
        self.curve = self._curve()

    def origin(self) -> str:
        config = self._config
        trained = f"trained with jaxpt on {count(self._timeline.tokens(self._step))} tokens"
        on_the_hub = self._on_the_hub(config.init_from)
        if config.init_from:
            parent = _link(on_the_hub) if on_the_hub else "an earlier model"
            sentences = [f"It began as {parent}, and was then {trained}."]
        elif config.branch_from:
            sentences = [f"It was {trained}, counting those of the run that it branched from."]
        else:
            sentences = [f"It was {trained}, from random weights."]
        if config.lora:
            sentences.append(f"That was by LoRA, of rank {config.lora.rank}, which is merged in.")
        if self.base and not on_the_hub:
            sentences.append(f"It descends from {_link(self.base)}.")
        if self._record.get("new_head"):
            sentences.append(_OF_A_NEW_HEAD)
        if config.distill:
            teacher = self._on_the_hub(config.distill.teacher)
            sentences.append(f"It was distilled from {_link(teacher) if teacher else 'a teacher'}.")
        if self._averaged:
            steps = ", ".join(map(str, self._averaged))
            sentences.append(f"Its weights are the mean of those at steps {steps}.")
        return " ".join(sentences)

    def sections(self) -> Iterator[str]:
        yield "## Data"
        yield _table(("Source", "From", "Tokens prepared", "Tokens read"), self._sources())
        if self._may_chat:
            yield _OF_CONVERSATIONS
        yield "## Training"
        yield _table(("Property", "Value"), self._compute())
        if self.curve:
            yield "The loss by step:"
            yield f"![The loss by step]({CURVE})"
        yield "## Scores"
        yield from self._scores()
        yield "## Samples"
        yield from self._samples()

    def _on_the_hub(self, name: str | None) -> str | None:
        return _hub_name(name, self._record.get("commits", {}))

    def _sources(self) -> Iterator[_Row]:
        for name, read in self._tokens_read.most_common():
            source, origin = self._config.data.sources[name], "own files"
            if dataset := _DATASET.match(source.path):
                origin = f"[{_text(dataset[1])}]({_HUB}/datasets/{dataset[1]})"
                origin += f", {_text(source.subset)}" if source.subset else ""
            elif source.path == "builtin:python":
                origin = "Python's standard library"
            size = self._record.get("sources", {}).get(name, {}).get("tokens")
            share = read / self._tokens_read.total()
            yield _text(name), origin, count(size) if size else "–", f"{count(read)} ({share:.0%})"

    def _compute(self) -> Iterator[_Row]:
        config, step, tokens = self._config, self._step, self._timeline.tokens(self._step)
        planned = f" of {config.train.steps:,}" if step < config.train.steps else ""
        yield "Steps", f"{step:,}{planned}"
        yield "Tokens", f"{tokens:,}"
        shape = self._timeline.at(step)
        yield "Batch", f"{shape.batch_size:,} sequences of {shape.seq_len:,} tokens"
        masked = f", with {rate:.0%} of the tokens" if (rate := config.data.mask_rate) else ""
        yield "Objective", _text(config.data.objective) + masked
        loss = "cross-entropy" if config.train.loss == "cross_entropy" else _text(config.train.loss)
        if distill := config.distill:
            loss += f", and with a weight of {distill.weight:g} the KL divergence from the teacher"
            loss += f" at temperature {distill.temperature:g}"
        if sampled := min(step, config.train.sampled_steps):
            loss += f", by a sampled softmax up to step {sampled:,}"
        yield "Loss function", loss
        if (name := config.optimizer.name) != GIVEN_OPTIMIZER:
            peak = f"{config.optimizer.lr:g}"
            yield "Optimizer", f"{_text(name)}, with a peak learning rate of {peak}"
        # The step itself may not have been logged, and an early release logged no FLOPs.
        if logged := float(self._history.along("tokens", step)):
            with suppress(UserError):
                yield "Compute", f"{self._history.along('flops', step) * tokens / logged:.3g} FLOPs"
            with suppress(UserError):
                yield "Training time", duration(self._history.along("time", step) * tokens / logged)
        starts = [each for each in self._record.get("starts", []) if each["step"] < step]
        if machines := dict.fromkeys(_machine(each["devices"]) for each in starts):
            yield "Hardware", ", then ".join(machines)

    def _curve(self) -> str | None:
        from jaxpt.report import COLOURS, Curve, chart

        training = self._history.curves.get(("loss", None), np.empty((0, 2)))
        held_out = [(score.step, score.loss) for score in held_out_losses(self._evaluations)]
        curves = [
            Curve(COLOURS[0], training[training[:, 0] <= self._step], (), "Training loss"),
            Curve(COLOURS[1], np.array(held_out), (), "Held-out loss"),
        ]
        drawn = [curve for curve in curves if len(curve.points)]
        return chart(drawn, self._step, may_be_log=True) if drawn else None

    def _latest_with(self, *keys: str) -> Line:
        having = (line for line in reversed(self._evaluations) if any(map(line.get, keys)))
        return next(having, {})

    def _when(self, line: Line) -> str:
        is_exported = line["step"] == self._step and not self._averaged
        return f"At step {line['step']:,}{'' if is_exported else ', and so not of these weights'}."

    def _scores(self) -> Iterator[str]:
        if not (line := self._latest_with("eval_loss", "eval_sets", "eval_tasks")):
            yield "The run had not been evaluated by this step."
            return
        texts = []
        if "eval_loss" in line:
            texts.append(("Held-out text", line["eval_loss"], line.get("eval_bits_per_byte")))
        sources = line.get("eval_sources") or {}
        for name, own in sources.items() if len(sources) > 1 else ():
            texts.append((f"Held-out text of {_text(name)}", own["loss"], own["bits_per_byte"]))
        for name, own in (line.get("eval_sets") or {}).items():
            texts.append((_text(name), own["loss"], own["bits_per_byte"]))
        masked = "" if self._config.model.causal else _OF_MASKED_SCORES
        yield self._when(line) + (f" Losses are in nats for each token.{masked}" if texts else "")
        if texts:
            rows = ((text, _figure(loss), _figure(bits)) for text, loss, bits in texts)
            yield _table(("Text", "Loss", "Bits per byte"), rows)
        if tasks := line.get("eval_tasks"):
            yield "### Benchmarks"
            yield _table(("Benchmark", "Metric", "Score", "Items"), _benchmarks(tasks))

    def _samples(self) -> Iterator[str]:
        if not (line := self._latest_with("samples")):
            yield "The run logged none by this step."
            return
        yield self._when(line)
        for sample in line["samples"][:_MOST_SAMPLES]:
            yield f"From “{_text(sample['prompt'])}”:" if sample["prompt"] else "With no prompt:"
            lines = printable(prose_for_sharing(sample["text"])).split("\n")
            folded = (textwrap.fill(line, _LINE_LENGTH, tabsize=4) for line in lines)
            yield _block("\n".join(folded), "text")


def _benchmarks(tasks: dict[str, dict[str, Any]]) -> Iterator[_Row]:
    for task, metrics in tasks.items():
        items = f"{metrics['items']:,}" if metrics.get("items") else "–"
        for metric, score in benchmark_scores(metrics).items():
            yield _text(task), _text(metric), score, items


def _machine(devices: dict[str, Any]) -> str:
    """A start's record has the chip, the hosts, and the size of each axis of the mesh."""
    chips = math.prod(size for axis, size in devices.items() if axis not in ("chip", "hosts"))
    return "CPU" if devices["chip"] == "cpu" else f"{chips} × {_text(devices['chip'])}"


def _hub_name(name: str | None, commits: dict[str, str]) -> str | None:
    """A relative path may look like one. Only what was fetched from the Hub has a commit."""
    return name.partition("@")[0] if name and name in commits else None


# Markdown


def _link(model: str) -> str:
    return f"[{_text(model)}]({_HUB}/{model})"


def _figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.4f}"


def _table(heading: _Row, rows: Iterable[_Row]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """On one line, with an entity for whatever Markdown, HTML, maths or a table would act on."""
    line = " ".join(printable(prose_for_sharing(text)).split())
    active = r"[\\`*\[\]<>|&#$~!:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(active, lambda found: f"&#{ord(found[0])};", line)


def _block(text: str, language: str) -> str:
    """In a fence that is longer than any within it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"
