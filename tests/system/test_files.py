import importlib
from unittest import mock

import pytest
from fsspec import AbstractFileSystem

from jaxpt.system.files import locate


@pytest.mark.parametrize("protocol", ["s3", "s3a"])
def test_making_a_folder_on_s3_asks_for_no_bucket(protocol):
    class Service(AbstractFileSystem):
        protocol = ("s3", "s3a")
        mkdir = mock.Mock()  # In s3fs, this makes the bucket.

    with mock.patch.dict(importlib.import_module("fsspec.registry")._registry, {protocol: Service}):
        folder = locate(f"{protocol}://buckte/tokens") / "part"
        folder.mkdir(parents=True, exist_ok=True)

        assert isinstance(folder.fs, Service)
    Service.mkdir.assert_not_called()
