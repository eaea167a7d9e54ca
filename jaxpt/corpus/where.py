"""`where`: a comparison of a record's fields, such as `score >= 3 and meta.language == 'la'`.

It is parsed as Python is, but never run: only the nodes that this module names have a meaning.
"""

import ast
import datetime
import operator
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from numbers import Number
from typing import Any

from jaxpt.corpus.files import BadRecord, field_names
from jaxpt.errors import UserError

Fields = dict[str, Any]
_Value = Callable[[Fields], Any]

_WORDS = {"true": True, "false": False, "null": None}
_ORDERS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]+)`""")
_LONGEST = 10_000  # Characters.
_GRAMMAR = (
    "Compare fields with numbers and quoted strings, by == != < <= > >= in, and join the "
    "comparisons with and, or, not: score >= 3 and meta.language in ['la', 'it']. A field with a "
    "space or a hyphen in its name goes between backticks."
)


class Where:
    def __init__(self, text: str):
        self.text = text
        self.fields: list[str] = []
        """The dotted names that it reads."""
        self._quoted: dict[str, str] = {}
        try:
            if len(text) > _LONGEST:
                raise ValueError("too long")
            source = " ".join(_QUOTED.sub(self._as_name, text).strip().splitlines())
            self._test = self._condition(ast.parse(source, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise UserError(f"where: {text[:200]!r} is not a comparison. {_GRAMMAR}") from None
        if not self.fields:
            raise UserError(f"where: {text!r} names no field. {_GRAMMAR}")

    def accepts(self, fields: Fields) -> bool:
        """A field that the record lacks is null, which is neither less nor more than anything."""
        return self._test(fields)

    def require_fields(self, file: str, records: Iterable[Fields]) -> None:
        """Refuse a field that none of a file's first records has."""
        known = dict.fromkeys(name for fields in records for name in _dotted(fields))
        if known and (unknown := [name for name in self.fields if name not in known]):
            raise UserError(
                f'{file}: where names "{unknown[0]}", which is no field here. Put a string in '
                f"quotes, or choose among: {field_names(known)}."
            )

    def _as_name(self, found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        self._quoted[name := f"_quoted_{len(self._quoted)}"] = found[1]
        return name

    def _condition(self, node: ast.expr) -> Callable[[Fields], bool]:
        match node:
            case ast.BoolOp(op=op, values=values):
                join = all if isinstance(op, ast.And) else any
                parts = [self._condition(value) for value in values]
                return lambda fields: join(part(fields) for part in parts)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                inner = self._condition(operand)
                return lambda fields: not inner(fields)
            case ast.Compare(left=left, ops=ops, comparators=others):
                sides = [*map(self._value, [left, *others])]
                links = list(zip(ops, sides, sides[1:], strict=False))
                return lambda fields: all(_holds(op, a(fields), b(fields)) for op, a, b in links)
        field = self._field(node)
        return lambda fields: _is_true(field(fields))

    def _value(self, node: ast.expr) -> _Value:
        is_word = isinstance(node, ast.Name) and node.id in _WORDS
        if isinstance(node, ast.Name | ast.Attribute) and not is_word:
            return self._field(node)
        constant = _constant(node)
        return lambda _: constant

    def _field(self, node: ast.expr) -> _Value:
        self.fields.append(name := self._name(node))
        return lambda fields: _look_up(fields, name)

    def _name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=name):
                return self._quoted.get(name, name)
            case ast.Attribute(value=outer, attr=name):
                return f"{self._name(outer)}.{self._quoted.get(name, name)}"
        raise ValueError("not a field")


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_constant(item) for item in items]
    raise ValueError("not a constant")


def _dotted(fields: Fields) -> Iterator[str]:
    for name, value in fields.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _dotted(value))


def _look_up(fields: Fields, name: str) -> Any:
    if name in fields:  # A table's column may have a dot in its name.
        return fields[name]
    outer, _, rest = name.partition(".")
    return _look_up(inner, rest) if isinstance(inner := fields.get(outer), dict) else None


def _holds(op: ast.cmpop, left: Any, right: Any) -> bool:
    if isinstance(op, ast.In | ast.NotIn):
        return _contains(right, left) == isinstance(op, ast.In)
    left, right = _like(left, right), _like(right, left)
    if type(op) not in _ORDERS:
        return (left == right) == isinstance(op, ast.Eq | ast.Is)
    try:
        return left is not None and right is not None and _ORDERS[type(op)](left, right)
    except TypeError:
        raise BadRecord(
            f"where cannot compare {reprlib.repr(left)} with {reprlib.repr(right)}"
        ) from None


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, list):
        return any(_holds(ast.Eq(), part, item) for item in whole)
    if whole is None or part is None:
        return False
    if isinstance(whole, str | dict) and isinstance(part, str):
        return part in whole
    raise BadRecord(f"where cannot look for {reprlib.repr(part)} in {reprlib.repr(whole)}")


def _like(value: Any, other: Any) -> Any:
    """A CSV has only strings, so one that spells a number or a truth value meets those as such."""
    if isinstance(value, datetime.date) and isinstance(other, str):
        return value.isoformat()
    if not isinstance(value, str) or not (other is None or isinstance(other, Number)):
        return value
    if not (word := value.strip().lower()):
        return None
    if word in _WORDS:
        return _WORDS[word]
    try:
        return int(word) if word.isdecimal() else float(word)
    except ValueError:
        return value


def _is_true(value: Any) -> bool:
    return bool(_like(value, True))
