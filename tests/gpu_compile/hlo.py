"""A compiled program's text: what is launched, how often, in what order, on how many bytes."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def bytes(self):
        return self.size * int([*re.findall(r"\d+", self.dtype), 8][0]) // 8


@dataclass
class Instruction:
    name: str
    results: list
    opcode: str
    operands: list
    attributes: str

    def callee(self, key="calls"):
        return (re.findall(rf"\b{key}=%([^\s,]+)", self.attributes) or [None])[0]


@dataclass
class Launch:
    kind: str
    """A collective's name, `product`, `attention`, `attention backward` or `other`."""
    times: int
    inputs: list
    outputs: list
    bytes: float
    instruction: Instruction
    is_optional: bool = False
    """In a loop whose length depends on the data. It counts once."""
    is_overlapped: bool = False
    """Of a collective: a product or attention is launched between its start and its end."""

    @property
    def flops(self):
        """Of a library's product. Each length but the batch's is in two of its three arrays."""
        (a, b), y = self.inputs[:2], self.outputs[0]
        return 2 * math.isqrt(a.size * b.size * y.size // math.prod(y.shape[:-2]))

    @property
    def groups(self):
        """Of a collective: a row of devices for each group, or for each source and its target."""
        text = self.instruction.attributes
        if found := re.search(r"(?:replica_groups|source_target_pairs)={{(.*?)}}", text):
            return np.array([_numbers(group) for group in found[1].split("},{")])
        if found := re.search(r"replica_groups=(\[.*?\])<=(\[.*?\])(T\(.*?\))?", text):
            shape, sizes, order = map(_numbers, found.groups(""))
            return (
                np.arange(math.prod(sizes))
                .reshape(sizes)
                .transpose(order or range(len(sizes)))
                .reshape(shape)
            )
        axes, used = re.search(r"replica_groups=mesh\[(.*?)\] {(.*?)}", text).groups()
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", axes)}
        used = [list(sizes).index(name.strip("'")) for name in used.split(",")]
        grid = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        grid = np.moveaxis(grid, used, range(-len(used), 0))
        return grid.reshape(-1, math.prod(grid.shape[-len(used) :]))

    def bytes_between_nodes(self, node_size=8):
        """The least that any algorithm sends from one node to another, over all its launches."""
        others = [len(set(group // node_size)) - 1 for group in self.groups]
        sent = [self.bytes * n * (2 if self.kind == "all-reduce" else 1) for n in others]
        if self.kind == "all-to-all":
            sent = [self.bytes * self.groups.shape[1] * n / (n + 1) for n in others]
        return self.times * sum(sent)


def _numbers(text):
    return [int(each) for each in re.findall(r"\d+", text)]


def _sources(instruction):
    """The names of all that it is computed from."""
    found, pending = set(), [instruction]
    while pending:
        new = [each for each in pending.pop().operands if each.name not in found]
        found.update(each.name for each in new)
        pending += new
    return found


class Program:
    def __init__(self, text):
        self.text, self._computations = text, {}
        for line in text.splitlines():
            if head := re.match(r"(ENTRY )?%(\S+) \(.*{$", line):
                body = self._computations["entry" if head[1] else head[2]] = {}
            elif found := _INSTRUCTION.match(line):
                name, types, opcode, operands, attributes = found.groups("")
                results = [
                    Array(dtype, tuple(map(int, re.findall(r"\d+", shape))))
                    for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
                ]
                names = re.findall(r"%([^\s,]+)", operands)
                operands = [body[each] for each in names if each in body]
                body[name] = Instruction(name, results, opcode, operands, attributes)
        self.launches = list(self._run("entry", 1))

    def races(self):
        """Each loop or branch with collectives whose end the next collective does not wait for.

        A CPU starts that one beside the loop, and its devices may then wait at different ones.
        """
        for body in self._computations.values():
            meeting = [each for each in body.values() if self._has_collectives(each)]
            for first, second in pairwise(meeting):
                if first.opcode not in _COLLECTIVES and first.name not in _sources(second):
                    yield first.name, second.name

    def _has_collectives(self, instruction):
        callees = re.findall(r"%([^\s,}]+)", instruction.attributes)
        inner = (each for name in callees for each in self._computations.get(name, {}).values())
        return instruction.opcode in _COLLECTIVES or any(map(self._has_collectives, inner))
        """In the order of the schedule."""

    def of_kind(self, *kinds):
        return [launch for launch in self.launches if launch.kind in kinds]

    def bytes_of(self, *kinds):
        return sum(launch.times * launch.bytes for launch in self.of_kind(*kinds))

    def between_nodes(self):
        """Each collective that crosses between nodes of eight devices, with its bytes."""
        sent = ((each, each.bytes_between_nodes()) for each in self.of_kind(*_COLLECTIVES))
        return [(launch, count) for launch, count in sent if count]

    def overlapped_share(self):
        """Of the bytes that collectives move, those in flight while a product or attention runs."""
        moved = {True: 0, False: 0}
        for launch in self.of_kind(*_COLLECTIVES):
            moved[launch.is_overlapped] += launch.times * launch.bytes
        return moved[True] / sum(moved.values())

    def _run(self, computation, times):
        in_flight = {}
        for each in self._computations[computation].values():
            if each.opcode.endswith("-done"):
                in_flight.pop(each.operands[0].name, None)
            elif each.opcode == "while":
                trips = re.search(r'"known_trip_count":{"n":"(\d+)', each.attributes)
                body = self._run(each.callee("body"), times * int(trips[1] if trips else 1))
                yield from (x if trips else replace(x, is_optional=True) for x in body)
            elif each.opcode == "call":
                yield from self._run(each.callee("to_apply"), times)
            elif each.opcode not in _NO_WORK:
                yield (launch := self._launch(each, times))
                if launch.kind in _COLLECTIVES:
                    if each.opcode.endswith("-start") and '"is_sync":true' not in each.attributes:
                        in_flight[each.name] = launch
                elif launch.kind != "other":
                    for collective in in_flight.values():
                        collective.is_overlapped = True

    def _launch(self, outer, times):
        core = outer
        while core.opcode.endswith("-start") and core.callee():
            core = list(self._computations[core.callee()].values())[-1]
        inside = list(self._computations.get(core.callee(), {}).values())
        inputs = [array for operand in core.operands for array in operand.results]
        outputs, kind = core.results, core.opcode.removesuffix("-start")
        if kind in _COLLECTIVES:  # What one device sends or receives, whichever is more.
            outputs = outputs[-len(inputs) :]
            moved = max(_bytes(inputs), _bytes(outputs))
            return Launch(kind, times, inputs, outputs, moved, core)
        calls = " ".join(
            each.attributes for each in [core, *inside] if each.opcode == "custom-call"
        )
        if "__cudnn$fmha" in calls:
            kind = "attention backward" if re.search(r"fmha\w*Backward", calls) else "attention"
        else:
            is_product = "__cublas" in calls or any(each.opcode == "dot" for each in inside)
            kind = "product" if is_product else "other"
        moved = _fusion_bytes(inside) if core.opcode == "fusion" else _bytes(inputs + outputs)
        for call in (each for each in inside if "__cublas" in each.attributes):  # Of slices.
            inputs, outputs = [each.results[0] for each in call.operands], call.results
        return Launch(kind, times, inputs, outputs, moved, core)

    def summary(self):
        kinds, others = Counter(), Counter()
        for launch in self.launches:
            kinds[launch.kind] += launch.times
            name = re.sub(r"[._]\d+", "", launch.instruction.name)
            types = " ".join(f"{each.dtype}{list(each.shape)}" for each in launch.outputs[:3])
            others[name, types] += launch.times * launch.bytes * (launch.kind == "other")
        lines = [f"{n} × {kind}: {self.bytes_of(kind) / 1e9:.2f} GB" for kind, n in kinds.items()]
        lines += [f"{n / 1e9:8.2f} GB {' '.join(key)}" for key, n in others.most_common(25)]
        return "\n".join(lines)


def _bytes(arrays):
    return sum(array.bytes for array in arrays)


def _fusion_bytes(inside):
    """What it writes, and the part of each operand that it reads."""

    def share_read(source):
        share = 0
        for user in (each for each in inside if any(source is x for x in each.operands)):
            is_subject = user.operands[0] is source
            if user.opcode in ("bitcast", "convert"):
                share += share_read(user)
            elif is_subject and user.opcode in ("slice", "dynamic-slice", "gather"):
                share += user.results[0].size / source.results[0].size
            elif not (is_subject and user.opcode in ("scatter", "dynamic-update-slice")):
                return 1
        return 1 if source is inside[-1] else min(1, share)

    written = _bytes(inside[-1].results)
    for each in inside:
        if each.opcode in ("scatter", "dynamic-update-slice"):  # These work in place.
            update = each.operands[2 if each.opcode == "scatter" else 1]
            written += _bytes(update.results) - _bytes(each.results)
    parameters = [each for each in inside if each.opcode == "parameter"]
    return written + sum(_bytes(each.results) * share_read(each) for each in parameters)
