"""A stored run reads what its release read, and a new one reads what the owner means."""

import pytest

from jaxpt.config.data import SourceConfig
from jaxpt.corpus.sources import open_source
from jaxpt.errors import UserError
from tests.corpus.layouts import MISREAD, MISREAD_BY_BOTH, READ_RIGHTLY
from tests.corpus.stores import byte_ids, everything, rules_of

# The tokens' fingerprint, from `open_source` in commit 5ff9467.
RELEASED = {
    "csv": "c77ae8c10cb7f4a9764f01c52f8db448",
    "csv in a folder": "a975eee9634aad68760fb1e86c954c7a",
    "splits": "a5437d242cd045f5e8ccae902acdd316",
    "notes": "a5437d242cd045f5e8ccae902acdd316",
    "links": "e3d0f95df9b3ca2f22e46c962b0b1ac5",
    "hub cache": "050cbf558ee49ca01506c2dacec2b9bb",
    "hidden": "a5437d242cd045f5e8ccae902acdd316",
    "nan": "a975eee9634aad68760fb1e86c954c7a",
    "pointer": "06535d0aa8a030c5e0dbdc7a95ac75e1",
    "wide ids": "d8fb6efa16c60c93387b7eb736cf5673",
    "folder": "c39cb7fb0fe99f48566c807e88f59b8e",
    "glob": "d428d19b82d52bbffab5299427fa3d98",
    "lines": "c39cb7fb0fe99f48566c807e88f59b8e",
    "bad line": "a975eee9634aad68760fb1e86c954c7a",
    "raw csv": "910a44d6b6937a242633d698e71ec98f",
    "test split": "a975eee9634aad68760fb1e86c954c7a",
    "ids": "917ed34903b2f838a16a4c4e34a713ef",
}


@pytest.fixture
def opened(here, bytewise, cache):
    return lambda layout, version=3: open_source(
        SourceConfig(**layout.source), bytewise, cache, rules_of(version)
    )


@pytest.mark.parametrize("name", MISREAD)
def test_each_format_keeps_its_reading_though_they_share_a_cache(name, opened):
    (layout := MISREAD[name]).write()

    for version in (2, 1, 3):
        if version == 1:
            assert opened(layout, 1).fingerprint == RELEASED[name]
        elif layout.meant:
            assert everything(opened(layout, version)) == byte_ids(layout.meant).tolist()
        else:
            with pytest.raises(UserError, match="Git LFS pointer"):
                opened(layout, version)


@pytest.mark.parametrize("name", MISREAD_BY_BOTH)
def test_format_2_keeps_its_reading_too(name, opened):
    layout, as_released = MISREAD_BY_BOTH[name]
    layout.write()

    assert everything(opened(layout, 2)) == byte_ids(as_released).tolist()
    assert everything(opened(layout)) == byte_ids(layout.meant).tolist()


@pytest.mark.parametrize("name", READ_RIGHTLY)
def test_a_corpus_that_was_read_rightly_keeps_its_fingerprint(name, opened):
    (layout := READ_RIGHTLY[name]).write()

    assert everything(opened(layout)) == byte_ids(layout.meant).tolist()
    assert {opened(layout, version).fingerprint for version in (1, 2, 3)} == {RELEASED[name]}
