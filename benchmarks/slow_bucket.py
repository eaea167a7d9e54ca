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


def _reply(status: int, body: bytes, header: str = "") -> bytes:
    header += f"x-goog-generation: 1\r\nContent-Length: {len(body)}\r\n"
    return f"HTTP/1.1 {status} -\r\n{header}\r\n".encode() + body


class SlowBucket:
    def __init__(self, objects: dict[str, bytes], delay: float, counter):
        self._objects, self._names = objects, sorted(objects)
        self._delay, self._counter = delay, counter

    def answer(self, request: str) -> bytes:
        path, _, query = request.split(" ", 2)[1].partition("?")
        name = unquote(path.partition("/o/")[2])
        if not name:
            return _reply(200, json.dumps(self._page(dict(parse_qsl(query)))).encode())
        if name not in self._objects:
            return _reply(404, b"{}")
        if "alt=media" not in query:
            return _reply(200, json.dumps(self._about(name)).encode())
        content = self._objects[name]
        if span := re.search(r"(?i)range: bytes=(\d+)-(\d+)", request):
            header = f"Content-Range: bytes {span[1]}-{span[2]}/{len(content)}\r\n"
            return _reply(206, content[int(span[1]) : int(span[2]) + 1], header)
        return _reply(200, content)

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
                    reply = bucket.answer(self.received.decode())
                    loop.call_later(bucket._delay, self.transport.write, reply)
                    self.received = b""
                    bucket._counter.value += 1

        loop.run_until_complete(loop.create_server(Connection, "127.0.0.1", PORT, backlog=2048))
        ready.set()
        loop.run_forever()
