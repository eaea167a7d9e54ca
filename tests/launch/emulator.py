"""gcp-storage-emulator on loopback, with what it lacks of Cloud Storage, and with faults to order.

It obeys `faults.json` in the folder that it is given, and notes each request in `requests.log`.
Every client has an object-only role: it may neither look up the bucket nor make one.
"""

import json
import re
import socketserver
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

FOLDER = Path(sys.argv[1])
download, upload = objects.download, objects._multipart_upload
storage_lock = threading.Lock()


def download_with_generation(request, response, storage, *arguments):
    """TensorStore needs an object's generation in order to read it a second time."""
    with suppress(NotFound):
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]
    download(request, response, storage, *arguments)


def upload_with_precondition(request, response, storage):
    if wanted := request.query.get("ifGenerationMatch"):
        name, generation = request.query.get("name", [request.data["meta"]["name"]])[0], "0"
        with suppress(NotFound):
            generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
        if wanted != [generation]:
            response.status = HTTPStatus.PRECONDITION_FAILED
            return
    upload(request, response, storage)


def in_turn(handler):
    """The storage is not made for threads. A client that is frozen must not hold it up."""

    def handle(request, *arguments):
        _ = request.data
        with storage_lock:
            handler(request, *arguments)

    return handle


class Router(server.Router):
    def handle(self, method):
        handler = self._request_handler
        line = f"{method} {unquote(handler.path)}"
        with (FOLDER / "requests.log").open("a") as file:
            file.write(f"{line}\n")
        fault = json.loads((FOLDER / "faults.json").read_text())
        if re.match(r"\w+ /storage/v1/b(/bucket)?/?(\?|$)", line):
            return self.refuse(HTTPStatus.FORBIDDEN)
        if fault and time.time() < fault["until"] and re.search(fault["match"], line):
            time.sleep(fault["delay"])
            if fault["status"]:
                return self.refuse(HTTPStatus(fault["status"]))
        with suppress(ConnectionError):
            super().handle(method)

    def refuse(self, status):
        server._read_raw_data(self._request_handler)
        response = server.Response(self._request_handler)
        response.status = status
        response.json({"error": {"code": status.value, "message": "Injected"}})
        response.close()


objects.download, objects._multipart_upload = download_with_generation, upload_with_precondition
for _, handlers in server.HANDLERS:
    for method, handler in handlers.items():
        handlers[method] = in_turn(download_with_generation if handler is download else handler)
server.Router = Router
socketserver.TCPServer.request_queue_size = 1024  # Orbax opens many connections at once.
buckets.create_bucket("bucket", storage := Storage(use_memory_fs=True))
listening = ThreadingHTTPServer(("127.0.0.1", 9023), partial(server.RequestHandler, storage))
print("started", flush=True)
listening.serve_forever()
