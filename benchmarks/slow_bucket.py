"""A stand-in for Cloud Storage that only reads, and answers every request after a fixed delay.

The emulator that the tests use manages a few hundred requests a second, and this many thousands.
Every shard in `gs://bucket/tokens` is the same one.
"""

import asyncio
import json
import re
from bisect import bisect_left
from pathlib import Path
from urllib.parse import parse_qsl, unquote

PORT, PAGE = 9024, 1000


def objects_of(work: Path, manifest: dict) -> dict[str, bytes]:
    saved = filter(Path.is_file, (work / "saved").rglob("*"))
    objects = {f"tokens/tokenizer/{p.relative_to(work / 'saved')}": p.read_bytes() for p in saved}
    objects["tokens/manifest.json"] = json.dumps(manifest).encode()
    for suffix in ("bin", "idx", "sum", "src"):
        content = (work / f"shard.{suffix}").read_bytes()
        objects |= {f"tokens/{entry['name']}.{suffix}": content for entry in manifest["shards"]}
    return objects


class SlowBucket:
    def __init__(self, objects: dict[str, bytes], delay: float, counter):
        self._objects, self._names = objects, sorted(objects)
        self._delay, self._counter = delay, counter

    def answer(self, request: str) -> tuple[int, bytes]:
        path, _, query = request.split(" ", 2)[1].partition("?")
        name = unquote(path.partition("/o/")[2])
        if not name:
            return 200, json.dumps(self._page(dict(parse_qsl(query)))).encode()
        if name not in self._objects:
            return 404, b"{}"
        if "alt=media" not in query:
            return 200, json.dumps(self._about(name)).encode()
        if span := re.search(r"(?i)range: bytes=(\d+)-(\d+)", request):
            return 206, self._objects[name][int(span[1]) : int(span[2]) + 1]
        return 200, self._objects[name]

    def _about(self, name: str) -> dict:
        return {"name": name, "size": str(len(self._objects[name])), "generation": "1"}

    def _page(self, query: dict[str, str]) -> dict:
        prefix, most = query.get("prefix", ""), min(PAGE, int(query.get("maxResults", PAGE)))
        first = int(query.get("pageToken") or bisect_left(self._names, prefix))
        names = [name for name in self._names[first : first + most + 1] if name.startswith(prefix)]
        more = {"nextPageToken": str(first + most)} if len(names) > most else {}
        return {"items": [self._about(name) for name in names[:most]], **more}

    def serve(self, ready) -> None:
        bucket, loop = self, asyncio.new_event_loop()

        class Connection(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport, self.received = transport, b""

            def data_received(self, data):
                self.received += data
                if self.received.endswith(b"\r\n\r\n"):
                    status, body = bucket.answer(self.received.decode())
                    head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n".encode()
                    loop.call_later(bucket._delay, self.transport.write, head + body)
                    self.received = b""
                    bucket._counter.value += 1

        loop.run_until_complete(loop.create_server(Connection, "127.0.0.1", PORT, backlog=2048))
        ready.set()
        loop.run_forever()
