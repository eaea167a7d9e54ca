"""Files that more than one corpus reads."""

from collections.abc import Mapping

from jaxpt.corpus.store import TokenStore


def shared_files(stores: Mapping[str, TokenStore]) -> dict[tuple[str, str], str]:
    """One such file for each pair of names. It is known by its real path or by its content."""
    readers: dict[tuple[str, str], str] = {}
    shared: dict[tuple[str, str], str] = {}
    for name, store in stores.items() if len(stores) > 1 else ():
        for file in store.made_from:
            real = None if isinstance(file.path, str) else str(file.path.resolve())
            for mark in filter(None, (real, file.digest, store.fingerprint)):
                if (first := readers.setdefault((mark, file.text_key), name)) != name:
                    shared.setdefault((first, name), str(file.path))
    return shared
