"""Files that more than one corpus reads."""

import os
from collections.abc import Mapping

from jaxpt.corpus.store import TokenStore


def shared_files(stores: Mapping[str, TokenStore]) -> dict[tuple[str, str], str]:
    """One such file for each pair of names. It is known by its real path or by its content."""
    readers: dict[tuple[str, str], str] = {}
    shared: dict[tuple[str, str], str] = {}
    files = [
        (n, file) for n, store in stores.items() if len(stores) > 1 for file in store.made_from
    ]
    for name, file in files:
        real = None if isinstance(file.path, str) else str(file.path.resolve())
        for mark in filter(None, (real, file.digest, stores[name].fingerprint)):
            if (first := readers.setdefault((mark, file.text_key), name)) != name:
                shared.setdefault((first, name), str(file.path))
    # A mere name counts only if a file of that name is being read: two folders may share a name.
    for name, file in files:
        if isinstance(file.path, str) and not file.digest:
            reader = readers.get((os.path.realpath(file.path), file.text_key), name)
            if reader != name:
                one, other = sorted((reader, name), key=list(stores).index)
                shared.setdefault((one, other), file.path)
    return shared
