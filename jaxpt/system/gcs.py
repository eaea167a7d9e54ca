"""gcsfs, made fit for a long run. `files.py` registers it, so Orbax and JAX use it too."""

import asyncio
import inspect
from collections.abc import Iterable
from typing import Any

import aiohttp
import gcsfs
from fsspec.asyn import sync_wrapper
from gcsfs.retry import HttpError, is_retriable

from jaxpt.errors import UserError
from jaxpt.system.retries import retrying

_CONNECTIONS = 400  # aiohttp's 100 would allow only 2,500 requests a second, at 40 ms each.


@retrying("Cloud Storage", lambda error: is_retriable(error) or isinstance(error, TimeoutError))
async def _send(*arguments: Any, **options: Any) -> Any:
    """One request, without gcsfs's own retries, which end after half a minute."""
    return await inspect.unwrap(gcsfs.GCSFileSystem._request)(*arguments, **options)


class CloudStorage(gcsfs.GCSFileSystem):
    """An outage raises TransientError. That is no OSError, so none takes it for a missing file."""

    session_kwargs: dict[str, Any]

    async def _request(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await _send(self, *arguments, **options)
        except HttpError as error:
            if error.code != 401:
                raise
            raise PermissionError(
                f"Cloud Storage: {error}. Run `gcloud auth application-default login`."
            ) from None

    async def _set_session(self) -> Any:
        if self._session is None and not self._use_client_cert:
            connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
            self.session_kwargs = {"connector": connector, **self.session_kwargs}
        return await super()._set_session()

    async def _isfile(self, path: str) -> bool:
        try:  # fsspec answers no after any error at all.
            return (await self._info(path))["type"] == "file"
        except FileNotFoundError:
            return False

    async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
        """With `create_parents`, gcsfs would make a bucket of a misspelt name."""
        if options.get("create_parents"):
            await self._require_bucket(path)
        await super()._mkdir(path, *arguments, **options)

    async def _require_bucket(self, path: str) -> None:
        bucket = self.split_path(path)[0]
        try:
            await self._call("GET", "b/{}/o", bucket, maxResults=1)
        except FileNotFoundError:
            raise UserError(
                f"gs://{bucket}: there is no such bucket. Correct the name, or create it."
            ) from None

    async def _sizes_in(self, folder: str, prefixes: Iterable[str]) -> dict[str, int]:
        """The size of each file whose name has one of the prefixes. They are listed all at once."""
        bucket, key, _ = self.split_path(f"{folder.rstrip('/')}/")
        sizes: dict[str, int] = {}

        async def add(prefix: str, page_token: str | None = None) -> None:
            page = await self._call(
                *("GET", "b/{}/o", bucket),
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
        except (FileExistsError, gcsfs.retry.GenerationMismatchError):
            return False
        return True

    require_bucket = sync_wrapper(_require_bucket)
    sizes_in = sync_wrapper(_sizes_in)
    fresh_info = sync_wrapper(_fresh_info)
    replace_if = sync_wrapper(_replace_if)
