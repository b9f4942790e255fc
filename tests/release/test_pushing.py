"""`--push`, against a stand-in for the hub on this machine."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from damage import alter
from helpers import digests
from mmicl.release.export import export


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*((200, self.server.repository) if self.server.repository else (404, {})))

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status, url = 200, f"{hub.address}/lab/model"
        reply = {"url": url, "commitUrl": f"{url}/commit/a", "commitOid": "a"}
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            private = bool(asked.get("private")) or asked.get("visibility") == "private"
            status = 409 if hub.repository else 200
            hub.repository = hub.repository or {"id": "lab/model", "private": private}
        elif "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [file | how for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            files = [e["value"] for e in map(json.loads, body.splitlines()) if e["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.reply(status, reply)

    def reply(self, status, record):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(record).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.repository, server.files = None, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        constants = {"ENDPOINT": server.address, "HF_HUB_DISABLE_XET": True}
        for name, value in (constants | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        # The client's shared instance has read its address already.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    export(trained, out := tmp_path_factory.mktemp("pushed") / "m", "small")
    return out


def test_every_file_goes_to_a_new_private_repository(cli, hub, trained, tmp_path):
    cli("export", trained, "--out", out := tmp_path / "a", "--push", "lab/model")
    assert hub.repository["private"]
    assert hub.files == {name: (out / name).read_bytes() for name in digests(out)}
    assert not any(b"hf_secret" in content for content in hub.files.values())


@pytest.mark.parametrize(("private", "flags"), [(True, []), (False, ["--public"])])
def test_a_repository_that_exists_takes_it(cli, hub, exported, private, flags):
    hub.repository = {"id": "lab/model", "private": private}
    cli("export", exported, "--out", exported, "--push", "lab/model", *flags)
    assert "weights.safetensors" in hub.files


@pytest.mark.parametrize(("private", "flags"), [(False, []), (True, ["--public"])])
def test_other_visibility_than_was_asked_is_refused(
    cli, hub, trained, exported, tmp_path, private, flags
):
    hub.repository = {"id": "lab/model", "private": private}
    early = cli("export", trained, "--out", tmp_path / "a", "--push", "lab/model", *flags, status=2)
    late = cli("export", exported, "--out", exported, "--push", "model", *flags, status=2)
    assert "--public" in early.err and "nothing was pushed" in late.err
    assert not hub.files and not [*tmp_path.iterdir()]


def test_it_is_not_mixed_with_another_model_nor_pushed_damaged(cli, hub, exported, tmp_path):
    siblings = [{"rfilename": "model.safetensors"}]
    hub.repository = {"id": "lab/model", "private": True, "siblings": siblings}
    words = "export", (out := shutil.copytree(exported, tmp_path / "m")), "--out", out
    assert "another model" in cli(*words, "--push", "lab/model", status=2).err
    assert "goes with --push" in cli(*words, "--public", status=2).err
    alter(out / "weights.safetensors")
    assert "was altered" in cli(*words, "--push", "lab/model", status=2).err
    assert not hub.files
