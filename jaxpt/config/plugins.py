"""Users' own code, registered under names that a config can give.

Only a config that the user names, or `--plugin`, has code imported. A stored run's never does.
"""

import functools
import hashlib
import importlib
import inspect
import itertools
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import AfterValidator, WrapValidator

from jaxpt.errors import Stop, UserError
from jaxpt.system.console import log

F = TypeVar("F", bound=Callable[..., Any])

KEYS = {
    "mixer": "model.mixer",
    "feed_forward": "model.feed_forward",
    "loss": "train.loss",
    "activation": "model.activation",
    "attention": "model.attention",
    "objective": "data.objective",
    "optimizer": "optimizer.name",
    "metric": "log.metrics",
}
"""The kinds of plug-in, and the key that names each."""
HOW_TO_REGISTER = "For a plug-in, add plugins=[FILE.py], or import it first."

Registry = dict[tuple[str, str], Any]

_registered: Registry = {}
_imported: dict[tuple[str, bytes], Registry] = {}
"""What each file or module has registered, by its name and its source."""
_versions: list[tuple[Registry, int]] = []
"""The numbers given to sets of functions, none of which has been called since."""
_numbers = itertools.count(1)
_is_settled = ContextVar("is_settled", default=False)
_is_unchecked = ContextVar("is_unchecked", default=False)


def register(kind: str, name: str, taken: Iterable[str] = ()) -> Callable[[F], F]:
    if kind not in KEYS:
        raise UserError(f"{kind!r} is not a kind of plug-in. Use one of {', '.join(KEYS)}.")
    # A part's name becomes part of its weights' names.
    spelling = r"[^\W\d_][\w-]*" if kind in ("mixer", "feed_forward") else ".+"
    if not (isinstance(name, str) and re.fullmatch(spelling, name)) or name.lower() in taken:
        raise UserError(f"{name!r} cannot name a new {kind}. Choose another name.")

    def add(function: F) -> F:
        _registered[kind, name] = function
        return function

    return add


class _Given(NamedTuple):
    """Stands where a plug-in's function would, and returns what that would make."""

    kind: str
    value: Any

    def __call__(self) -> Any:
        return self.value

    def __repr__(self) -> str:
        return f"jaxpt.train({self.kind}=...)"


@contextmanager
def given(kind: str, name: str, value: Any) -> Iterator[None]:
    """An argument of `jaxpt.train` is a plug-in for as long as that runs."""
    _registered[kind, name] = _Given(kind, value)
    try:
        yield
    finally:
        del _registered[kind, name]


def version() -> int:
    """Stands for what the registered functions compute. Programs of another version are unfit.

    A function may read anything, which may change at any time. So each call of one ends a version.
    """
    if not _registered:
        return 0
    for functions, number in _versions:
        if functions == _registered:
            return number
    _versions.append((dict(_registered), number := next(_numbers)))
    return number


@contextmanager
def settled() -> Iterator[None]:
    """For a sweep: none of the user's code runs between its runs, so they may share programs."""
    _versions.clear()
    token = _is_settled.set(True)
    try:
        yield
    finally:
        _is_settled.reset(token)
        _versions.clear()


def registered(kind: str, name: str) -> Any:
    return _registered.get((kind, name))


def is_registered(kind: str, name: object) -> bool:
    return isinstance(name, str) and (kind, name) in _registered


def find(kind: str, name: str) -> Callable[..., Any]:
    """The function or class. Whatever it raises becomes a UserError with its file and line."""
    return blamed(kind, name)(lambda *args, **options: _registered[kind, name](*args, **options))


@contextmanager
def blamed(kind: str, name: str) -> Iterator[None]:
    """Around any call of a part that may be a plug-in, or of what it has made."""
    if not is_registered(kind, name):
        yield
        return
    if kind != "objective" and not _is_settled.get():  # An objective is in no program.
        _versions.clear()
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        raise mistake(kind, name, f"raised {_described(error)}", error) from error


def mistake(kind: str, name: str, what: str, error: Exception | None = None) -> UserError:
    file, line = _definition(_registered[kind, name])
    line = _line_in(file, error) or line
    return UserError(f"{file}{f':{line}' if line else ''}: the {kind} {name} {what}")


def fingerprint(kind: str, name: str) -> dict[str, str]:
    """What a run records: the file, and hashes of the function's source and of all it uses."""
    function = _registered[kind, name]
    return {
        "file": _definition(function)[0],
        "source": _digest([_source(function)]),
        "uses": _digest(_described_in_full(function, {})),
    }


def warn_of_changes(recorded: dict[str, dict[str, str]], used: Iterable[tuple[str, str]]) -> None:
    """`recorded` has a run's fingerprints by `KIND NAME`, and `used` some kinds and names."""
    for kind, name in used:
        if then := recorded.get(title := f"{kind} {name}"):
            now = fingerprint(kind, name)
            if any(then[key] != now[key] for key in ("source", "uses") if key in then):
                log.warning(
                    "the %s, in %s, has changed since the run last started.", title, now["file"]
                )


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]


def _source(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


def _described_in_full(
    value: Any, seen: dict[int, Any], names: Iterable[str] = ()
) -> Iterator[str]:
    """A value, with the user's code and the values that it leads to. A library's is only named.

    `names` are those that the function which led here may look up in a module.
    """
    if isinstance(value, str | bytes | int | float | complex | Path | None):
        yield repr(value)
        return
    if id(value) in seen and not inspect.ismodule(value):
        return
    seen[id(value)] = value  # Kept, so that no other value is given its id.
    parts: Any = ()
    if hasattr(type(value), "__array__") and not inspect.isclass(value):
        with suppress(TypeError):  # JAX's random keys give none.
            yield hashlib.sha256(value.__array__().tobytes()).hexdigest()
    elif isinstance(value, dict):
        parts = itertools.chain(*value.items())
    elif isinstance(value, set | frozenset):
        yield from sorted(_digest(_described_in_full(each, {})) for each in value)
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        parts = value.__func__, value.__self__
    elif inspect.isfunction(value) and _is_the_users(value.__code__.co_filename):
        yield _source(value.__code__)
        names = sorted(_names_in(value.__code__))
        read = [value.__globals__[name] for name in names if name in value.__globals__]
        parts = value.__defaults__, value.__kwdefaults__, *_enclosed(value), *read
    elif inspect.ismodule(value):
        if _is_the_users(getattr(value, "__file__", None)):
            found = [vars(value)[name] for name in names if name in vars(value)]
            parts = [each for each in found if not (inspect.ismodule(each) and id(each) in seen)]
    elif inspect.isclass(value):
        yield value.__qualname__
        module = sys.modules.get(value.__module__)
        if value.__module__ == "__main__" or _is_the_users(getattr(module, "__file__", None)):
            own = vars(value).items()
            parts = [each for key, each in own if not key.startswith("__") or callable(each)]
            parts += value.__bases__
    elif wrapped := getattr(value, "__wrapped__", None):  # As by jax.jit.
        parts = [wrapped]
    elif inspect.isroutine(value):
        yield getattr(value, "__name__", "")
        parts = _enclosed(value)  # The settings that a library's function was made with.
    else:
        attributes = getattr(value, "__dict__", {})
        parts = type(value), [attributes[name] for name in names if name in attributes]
        if _is_the_users(getattr(sys.modules.get(type(value).__module__), "__file__", None)):
            parts = type(value), attributes
    for part in parts:
        yield from _described_in_full(part, seen, names)


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable is not set yet.
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if inspect.iscode(each)]
    return set(code.co_names).union(*inner)


def _is_the_users(file: str | None) -> bool:
    libraries = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parent.parent}/", "<frozen")
    if not file or file.startswith(libraries):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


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
    """Of a module's class, it is where `__call__` stands."""
    if inspect.isclass(function):
        function = inspect.getattr_static(function, "__call__", function.__init__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)


def _line_in(file: str, error: Exception | None) -> int | None:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return next((each.lineno for each in reversed(frames) if each.filename == file), None)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"
