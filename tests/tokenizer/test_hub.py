"""Fetching by name, from a stand-in for the Hub on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from jaxpt.convert.hf_weights import read_model
from jaxpt.errors import TransientError, UserError
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.huggingface import commits_of, pin
from tests import toy
from tests.commands import cluster_environments
from tests.convert import folders

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        asked = re.search(r"/(resolve|tree|revision)/([^/]+)/?(.*)", path)
        kind, revision, file = map(unquote, asked.groups()) if asked else ("", "main", "")
        if (commit := self.server.refs.get(revision, revision)) not in self.server.commits:
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            return self.end_headers()
        files = self.server.commits[commit]
        if kind == "resolve":
            body = files[file]
        elif kind == "tree":
            listing = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files
            ]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "some/model", "sha": commit, "siblings": siblings}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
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
    server.commits, server.refs, server.status = {FIRST: {}}, {"main": FIRST}, 200
    monkeypatch.setattr("jaxpt.tokenizer.huggingface._commits", {})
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


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}


@pytest.fixture
def versions(tmp_path, hub):
    """Two commits of a model, whose final norms are all 1 and all 2. `main` is the first."""
    files = contents(folders.chat(tmp_path / "chat"))
    for scale, commit in enumerate((FIRST, SECOND), start=1):
        tensors = safetensors.numpy.load(files["model.safetensors"])
        tensors["model.norm.weight"] = np.full(32, scale, np.float32)
        hub.commits[commit] = files | {"model.safetensors": safetensors.numpy.save(tensors)}
    hub.refs |= {"v2.0": SECOND, "refs/pr/7": SECOND}
    return hub


def version_of(model):
    return model.weight("final_norm.scale")[0]


@pytest.mark.parametrize("revision", ["v2.0", "refs/pr/7", SECOND])
def test_a_revision_is_a_tag_a_branch_or_a_commit_and_serves_offline(
    versions, monkeypatch, revision
):
    name = f"some/model@{revision}"
    assert [version_of(read_model(each)) for each in (name, "some/model")] == [2, 1]

    monkeypatch.setattr("jaxpt.tokenizer.huggingface._commits", {})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert version_of(read_model(name)) == 2
    assert commits_of([name, "a/folder", None]) == {name: SECOND}


def test_a_revision_that_the_hub_lacks_is_refused(versions):
    with pytest.raises(UserError, match=r"some/model@v3: .*Revision Not Found"):
        load_tokenizer("some/model@v3")


def test_a_branch_that_moves_does_not_give_another_commits_weights(versions):
    model = read_model("some/model")
    versions.refs["main"] = SECOND

    assert version_of(model) == 1


def test_a_host_that_saw_a_later_commit_takes_the_one_that_it_is_given(versions, tmp_path):
    versions.refs["main"] = SECOND
    assert (pin("some/model"), pin(str(tmp_path))) == (SECOND, None)

    assert pin("some/model", FIRST) == FIRST
    assert version_of(read_model("some/model")) == 1


def test_a_run_records_its_commit_and_keeps_it_when_the_branch_has_moved(versions, config):
    keys = ["init_from=some/model", "eval={holdout: 0, prompts: []}"]
    for steps in (1, 2):
        toy.train(config, *keys, f"train.steps={steps}")
        record = json.loads((config.parent / "run" / "run.json").read_text())
        assert record["commits"] == {"some/model": FIRST}
        versions.refs["main"] = SECOND
        pin("some/model", SECOND)  # As a later process would find it.


@pytest.mark.release
def test_every_host_takes_the_first_hosts_commit(versions, config, tmp_path):
    """The second host is offline, and `main` in its cache is another commit."""
    read_model(f"some/model@{FIRST}").verify()
    versions.refs["main"] = SECOND
    read_model("some/model").verify()
    versions.refs["main"] = FIRST
    own = [
        {"HF_HUB_CACHE": str(tmp_path / "first"), "HF_HUB_OFFLINE": "0"},
        {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"},
    ]
    shared = {"HF_ENDPOINT": huggingface_hub.constants.ENDPOINT, "HF_HUB_DISABLE_TELEMETRY": "1"}
    keys = ["init_from=some/model", "train.steps=1", "optimizer.lr=1e-6", "mesh.fsdp=2"]
    hosts = [
        toy.start("train", config, *keys, env=env | shared | own[index])
        for index, env in enumerate(cluster_environments(2))
    ]
    said = [host.communicate(timeout=300)[1] for host in hosts]

    assert [host.returncode for host in hosts] == [0, 0], said
    scale = toy.arrays(tmp_path / "run", 1)["params/final_norm.scale"]
    np.testing.assert_allclose(scale, 1, atol=1e-3)


def test_a_download_and_the_reading_of_weights_say_that_they_have_begun(versions, messages):
    versions.commits[FIRST]["config.json"] += b" " * 3 * 2**20
    versions.commits[FIRST]["pytorch_model.bin"] = bytes(2**20)
    reading = "Reading the 21.9k weights of some/model."  # 264 × 32 + 4 × 32² + 3 × 32 × 96 + 96

    for expected in (["Downloading 3.0 MiB of some/model.", reading], [reading]):
        messages.clear()
        model = read_model("some/model")
        model.weight("embed.weight"), model.weight("final_norm.scale")
        assert messages.messages == expected


def test_a_models_templates_and_the_shards_that_its_index_names_are_fetched(tmp_path, hub):
    folder, shard = folders.chat(tmp_path / "chat"), "parts/weights[1].safetensors"
    files = hub.commits[FIRST] = contents(folder)
    files[shard] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"": shard}}).encode()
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
    hub.commits[FIRST] = contents(folder)
    monkeypatch.setenv("JAXPT_RETRY_SECONDS", "60")
    threading.Timer(0.3, setattr, [hub, "status", 200]).start()
    assert load_tokenizer("some/model").fingerprint == load_tokenizer(folder).fingerprint
