"""Fetching by name, from a stand-in for the Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

from jaxpt.convert.huggingface import read_model
from jaxpt.errors import TransientError, UserError
from jaxpt.tokenizer import load_tokenizer
from tests.convert import folders

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/resolve/" in path:
            body = files[path.split("/", 5)[5]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files
            ]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.status = {}, 200
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def test_a_models_templates_and_the_shards_that_its_index_names_are_fetched(tmp_path, hub):
    folder, shard = folders.chat(tmp_path / "chat"), "parts/weights[1].safetensors"
    hub.files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
    hub.files[shard] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"": shard}}).encode()
    model = read_model("some/model")

    assert model.weight("embed.weight").shape == (264, 32)
    assert len(model.tokenizer.source.settings["chat_template"]) == 2
    assert model.tokenizer.source.stop_ids == [263, 259]


def test_the_hubs_refusal_is_passed_on(hub):
    hub.status = 403

    with pytest.raises(UserError, match=r"403 Forbidden.*127\.0\.0\.1"):
        load_tokenizer("some/model")


def test_being_offline_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    with pytest.raises(UserError, match=r"(?s)no such file or folder, and the Hug.*HF_HUB_OFFLINE"):
        load_tokenizer("latni")


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_of_the_hub_is_waited_out_and_then_left_to_a_restart(
    tmp_path, hub, monkeypatch, status
):
    hub.status = status
    monkeypatch.setenv("JAXPT_RETRY_SECONDS", "0")
    with pytest.raises(TransientError, match=f"Hub has failed.*{status}"):
        load_tokenizer("some/model")

    folder = folders.chat(tmp_path / "chat")
    hub.files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
    monkeypatch.setenv("JAXPT_RETRY_SECONDS", "60")
    threading.Timer(0.3, setattr, [hub, "status", 200]).start()
    assert load_tokenizer("some/model").fingerprint == load_tokenizer(folder).fingerprint
