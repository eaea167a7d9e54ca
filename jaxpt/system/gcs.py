"""gcsfs, made fit for a long run. `files.py` registers it, so Orbax and JAX use it too."""

import asyncio
import functools
import logging
import os
from collections.abc import Iterable
from typing import Any

from fsspec.asyn import sync_wrapper
from gcsfs.core import GCSFileSystem
from gcsfs.retry import GenerationMismatchError, HttpError, is_retriable

from jaxpt.errors import UserError
from jaxpt.system.files import retrying

_CONNECTIONS = 512  # At 40 ms each, that allows 12,800 requests a second.

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error that it then raises.


@functools.cache
def _key_value_store(bucket: str) -> Any:
    import tensorstore

    limits = {
        "gcs_request_concurrency": {"limit": _CONNECTIONS},
        "gcs_request_retries": {"max_retries": 1},
    }
    return tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket, "context": limits}).result()


class CloudStorage(GCSFileSystem):
    """An outage raises TransientError. That is no OSError, so none takes it for a missing file.

    It builds on `gcsfs.core`, since gcsfs's default class also makes gRPC calls, past the retries.
    It needs a role only for objects, and never makes a bucket.
    """

    @retrying("Cloud Storage", lambda error: is_retriable(error) or isinstance(error, TimeoutError))
    async def _call(self, *arguments: Any, **options: Any) -> Any:
        """Every request is a call. gcsfs's own retries, within it, end after half a minute."""
        try:
            return await super()._call(*arguments, **options)
        except HttpError as error:
            if error.code != 401 or is_retriable(error):
                raise
            raise PermissionError(
                f"Cloud Storage: {error}. Run `gcloud auth application-default login`."
            ) from None

    async def _isfile(self, path: str) -> bool:
        try:  # fsspec answers no after any error at all.
            return (await self._info(path))["type"] == "file"
        except FileNotFoundError:
            return False

    async def _info(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        bucket, key, _ = self.split_path(path)
        if key:
            return await super()._info(path, *arguments, **options)
        # With no right to look a bucket up, gcsfs takes an empty one for missing.
        await self._call("GET", "b/{}/o", bucket, maxResults=1)
        return {"name": bucket, "size": 0, "type": "directory"}

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """A folder needs no making. gcsfs would make a bucket of a misspelt name."""
        await self._require_bucket(path)

    async def _require_bucket(self, path: str) -> None:
        if not await self._exists(bucket := self.split_path(path)[0]):
            raise UserError(
                f"gs://{bucket}: there is no such bucket. Correct the name, or create it."
            )

    async def _sizes_in(self, folder: str, prefixes: Iterable[str]) -> dict[str, int]:
        """The size of each file whose name has one of the prefixes. They are listed all at once."""
        bucket, key, _ = self.split_path(f"{folder.rstrip('/')}/")
        sizes: dict[str, int] = {}

        async def add(prefix: str, page_token: str | None = None) -> None:
            page = await self._call(
                "GET",
                "b/{}/o",
                bucket,
                prefix=key + prefix,
                fields="items(name,size),nextPageToken",
                pageToken=page_token,
                json_out=True,
            )
            sizes.update({o["name"][len(key) :]: int(o["size"]) for o in page.get("items", ())})
            if "nextPageToken" in page:
                await add(prefix, page["nextPageToken"])

        await asyncio.gather(*map(add, prefixes))
        return sizes

    async def _fresh_info(self, path: str) -> dict[str, Any] | None:
        """An object's generation, time and metadata, never from a cached listing."""
        try:
            return await self._call("GET", "b/{}/o/{}", *self.split_path(path)[:2], json_out=True)
        except FileNotFoundError:
            return None

    async def _replace_if(
        self, path: str, generation: int, content: bytes, metadata: dict[str, str] | None = None
    ) -> bool:
        """Write an object if it still has this generation; 0 stands for no object."""
        try:
            await self._pipe_file(path, content, metadata, if_generation_match=generation)
        except (FileExistsError, GenerationMismatchError):
            return False
        return True

    def read_ranges(self, paths: list[str], starts: list[int], stops: list[int]) -> list[Any]:
        """As `cat_ranges`, but by TensorStore, which takes far less processor time.

        Whatever it fails to read is left to gcsfs, with its retries and its own credentials.
        """
        is_emulated = "STORAGE_EMULATOR_HOST" in os.environ
        is_same_service = is_emulated == ("TENSORSTORE_GCS_HTTP_URL" in os.environ)
        if not is_same_service or self.storage_options.get("endpoint_url"):
            return self.cat_ranges(paths, starts, stops)
        reads = []
        for path, start, stop in zip(paths, starts, stops, strict=True):
            bucket, _, key = path.partition("/")
            reads.append(_key_value_store(bucket).read(key, byte_range=slice(start, stop)))
        contents = [not read.exception() and read.result().value for read in reads]
        if missed := [n for n, content in enumerate(contents) if not content]:
            again = self.cat_ranges(*([each[n] for n in missed] for each in (paths, starts, stops)))
            for n, content in zip(missed, again, strict=True):
                contents[n] = content
        return contents

    mkdir = sync_wrapper(_mkdir)  # gcsfs's is bound to its own `_mkdir`.
    require_bucket = sync_wrapper(_require_bucket)
    sizes_in = sync_wrapper(_sizes_in)
    fresh_info = sync_wrapper(_fresh_info)
    replace_if = sync_wrapper(_replace_if)
