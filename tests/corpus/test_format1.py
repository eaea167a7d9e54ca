"""A run of format 1 reads what jaxpt 0.1.0 read, and a new one reads what the owner means."""

import json

import pytest

from jaxpt.config.data import SourceConfig
from jaxpt.corpus.sources import open_source
from jaxpt.errors import UserError
from tests.corpus.layouts import MISREAD, READ_RIGHTLY
from tests.corpus.stores import byte_ids, everything

# The tokens' fingerprint and the cache's entries, from `open_source` in commit 5ff9467.
RELEASED = {
    "csv": ("c77ae8c10cb7f4a9764f01c52f8db448", ["d6fef7c4a6282cacf547d7473850886f"]),
    "csv in a folder": ("a975eee9634aad68760fb1e86c954c7a", ["b5d52850fa7a65339734091e05cd127b"]),
    "splits": ("a5437d242cd045f5e8ccae902acdd316", ["0c67132b9266f257928f12bfa8c5bc5a"]),
    "notes": ("a5437d242cd045f5e8ccae902acdd316", ["f401bbb0c4875a7ef507315e2714af94"]),
    "links": ("e3d0f95df9b3ca2f22e46c962b0b1ac5", ["bb0c88ae717e8c4b70c3e9f8af4b195a"]),
    "hub cache": ("050cbf558ee49ca01506c2dacec2b9bb", ["0b49f31cf23484777b35f6800eefcc5c"]),
    "hidden": ("a5437d242cd045f5e8ccae902acdd316", ["f401bbb0c4875a7ef507315e2714af94"]),
    "nan": ("a975eee9634aad68760fb1e86c954c7a", ["ec60ea6e64dbea1770072f730711908b"]),
    "pointer": ("06535d0aa8a030c5e0dbdc7a95ac75e1", ["225b8a81ff468be4644cacdd6c9d7adf"]),
    "wide ids": ("d8fb6efa16c60c93387b7eb736cf5673", []),
    "folder": ("c39cb7fb0fe99f48566c807e88f59b8e", ["2ff683a3084ddf5814c0beb4dbbe43c2"]),
    "glob": ("d428d19b82d52bbffab5299427fa3d98", ["d6b32903d1020c5964087863365a02e9"]),
    "lines": ("c39cb7fb0fe99f48566c807e88f59b8e", ["03b85d5124d83e508471016f137a8eb2"]),
    "bad line": ("a975eee9634aad68760fb1e86c954c7a", ["c0a1c86242e638cd58cab8f809e2b7b7"]),
    "raw csv": ("910a44d6b6937a242633d698e71ec98f", ["bd97a82c9de1816c409dcd427ddc8cbe"]),
    "test split": ("a975eee9634aad68760fb1e86c954c7a", ["cdf91bee02edeae8032a705760cd14bd"]),
    "ids": ("917ed34903b2f838a16a4c4e34a713ef", []),
}


@pytest.fixture
def opened(here, bytewise, cache):
    return lambda layout, **options: open_source(
        SourceConfig(**layout.source), bytewise, cache, **options
    )


def entries(cache):
    return [path.name for path in cache.glob("tokens/*")]


@pytest.mark.parametrize("order", [(1, 2, 1), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("name", MISREAD)
def test_each_format_keeps_its_reading_though_they_share_a_cache(name, order, opened):
    (layout := MISREAD[name]).write()

    for run_format in order:
        if run_format == 1:
            assert opened(layout, run_format=1).fingerprint == RELEASED[name][0]
        elif layout.meant:
            assert everything(opened(layout)) == byte_ids(layout.meant).tolist()
        else:
            with pytest.raises(UserError, match="Git LFS pointer"):
                opened(layout)


@pytest.mark.parametrize("run_format", [1, 2])
@pytest.mark.parametrize("name", READ_RIGHTLY)
def test_a_corpus_that_was_read_rightly_keeps_its_fingerprint_and_key(
    name, run_format, opened, cache
):
    (layout := READ_RIGHTLY[name]).write()

    store = opened(layout, run_format=run_format)

    assert everything(store) == byte_ids(layout.meant).tolist()
    assert (store.fingerprint, entries(cache)) == RELEASED[name]


@pytest.mark.parametrize("name", MISREAD)
def test_format_1_finds_the_cache_that_it_had(name, opened, cache):
    (layout := MISREAD[name]).write()

    assert (opened(layout, run_format=1).fingerprint, entries(cache)) == RELEASED[name]


def test_a_new_run_uses_an_older_entry_unless_lines_were_set_aside_in_it(opened, cache, messages):
    for layout, tokenized in [(READ_RIGHTLY["folder"], 0), (MISREAD["nan"], 1)]:
        layout.write()
        opened(layout, run_format=1)
        for path in cache.rglob("manifest.json"):
            manifest = json.loads(path.read_bytes())
            manifest.pop("run_format", None)  # As 0.1.0 wrote it.
            path.write_text(json.dumps(manifest))
        messages.clear()

        assert everything(opened(layout)) == byte_ids(layout.meant).tolist()
        assert messages.text.count("Tokenizing") == tokenized
