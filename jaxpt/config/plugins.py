"""Users' own code, registered under names that a config can give.

Only a config that the user names, or `--plugin`, has code imported. A stored run's never does.
"""

import functools
import hashlib
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AfterValidator, WrapValidator

from jaxpt.errors import Stop, UserError

F = TypeVar("F", bound=Callable[..., Any])

KEYS = {
    "activation": "model.activation",
    "attention": "model.attention",
    "objective": "data.objective",
    "optimizer": "optimizer.name",
    "metric": "log.metrics",
}
"""The kinds of plug-in, and the key that names each."""
HOW_TO_REGISTER = "For a plug-in, add plugins=[FILE.py], or import it first."

Registry = dict[tuple[str, str], Callable[..., Any]]

_registered: Registry = {}
_imported: dict[tuple[str, bytes], Registry] = {}
"""What each file or module has registered, by its name and its source."""
_versions: list[Registry] = []
_is_unchecked = ContextVar("is_unchecked", default=False)


def register(kind: str, name: str, taken: Iterable[str] = ()) -> Callable[[F], F]:
    if kind not in KEYS:
        raise UserError(f"{kind!r} is not a kind of plug-in. Use one of {', '.join(KEYS)}.")
    if not (isinstance(name, str) and name) or name.lower() in taken:
        raise UserError(f"{name!r} cannot name a new {kind}. Choose another name.")

    def add(function: F) -> F:
        _registered[kind, name] = function
        return function

    return add


def version() -> int:
    """Stands for the functions now registered. Programs that were traced with others are unfit."""
    if _registered not in _versions:
        _versions.append(dict(_registered))
    return _versions.index(_registered)


def is_registered(kind: str, name: object) -> bool:
    return isinstance(name, str) and (kind, name) in _registered


def find(kind: str, name: str) -> Callable[..., Any]:
    """The function. Whatever it raises becomes a UserError with its file and line."""
    return guarded(_registered[kind, name], kind, name)


def guarded(function: Callable[..., Any], kind: str, name: str) -> Callable[..., Any]:
    """For a plug-in's function, or for one that it has made."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Stop:
            raise
        except Exception as error:
            raise mistake(kind, name, f"raised {_described(error)}", error) from error

    return call


def mistake(kind: str, name: str, what: str, error: Exception | None = None) -> UserError:
    file, line = _definition(_registered[kind, name])
    return UserError(f"{file}:{_line_in(file, error) or line}: the {kind} {name} {what}")


def fingerprint(kind: str, name: str) -> dict[str, str]:
    """What a run records: the file, and a hash of the function's own source."""
    function, source = _registered[kind, name], ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    return {"file": _definition(function)[0], "source": digest}


def import_all(names: Iterable[str]) -> None:
    """Each is a .py file or a module's name. A file runs again only once it has changed.

    What they register takes the place of what other files have registered meanwhile.
    """
    for name in names:
        try:
            _import(name)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [each.filename for each in frames if each.name == "<module>"]
            file = error.filename if isinstance(error, SyntaxError) else own[-1] if own else None
            if not file:
                fault = "no such file" if is_file(name) else "no such module. A file ends in .py"
                raise UserError(f"{name}: {fault}.") from None
            line = error.lineno if isinstance(error, SyntaxError) else _line_in(file, error)
            raise UserError(f"{file}:{line}: {_described(error)}") from error


def is_file(name: str) -> bool:
    return name.lower().endswith(".py")


def _import(name: str) -> None:
    path = Path(name).expanduser().absolute()
    key = (str(path), path.read_bytes()) if is_file(name) else (name, b"")
    if key not in _imported:
        before = dict(_registered)
        _run(path, key[1]) if is_file(name) else importlib.import_module(name)
        _imported[key] = {k: f for k, f in _registered.items() if before.get(k) is not f}
    _registered.update(_imported[key])


def _run(path: Path, source: bytes) -> None:
    name = f"jaxpt_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))


@contextmanager
def unchecked() -> Iterator[None]:
    """For reading a stored config: any name passes, and nothing is imported."""
    token = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(token)


def are_checked() -> bool:
    return not _is_unchecked.get()


def or_registered(kind: str) -> WrapValidator:
    """Lets a key that has some built-in choices take a plug-in's name too."""

    def read(value: Any, validate: Any) -> Any:
        is_plugin = is_registered(kind, value) or (isinstance(value, str) and not are_checked())
        return value if is_plugin else validate(value)

    return WrapValidator(read)


def only_registered(kind: str) -> AfterValidator:
    def check(name: str) -> str:
        if are_checked() and not is_registered(kind, name):
            raise ValueError(f"no {kind} is registered as {name!r:.40}. {HOW_TO_REGISTER}")
        return name

    return AfterValidator(check)


def _definition(function: Callable[..., Any]) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)


def _line_in(file: str, error: Exception | None) -> int | None:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return next((each.lineno for each in reversed(frames) if each.filename == file), None)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"
