"""The configs that ship with jaxpt."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def recipes() -> dict[str, Path]:
    # A wheel holds the folder inside the package; a checkout, beside it.
    home = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted(home.glob("configs/*.yaml"))}
