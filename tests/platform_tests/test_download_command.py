"""`ctaod download` against a local server that has COCO's paths."""

import hashlib
import http.server
import threading
import zipfile
from types import SimpleNamespace

import pytest

import miniatures
from ctaod_core.errors import InputError
from ctaod_platform.commands import download
from ctaod_platform.download import unpack


@pytest.fixture
def server(tmp_path, monkeypatch):
    site = tmp_path / "site"
    miniatures.coco(site, miniatures.frames(3))
    miniatures.coco(site, miniatures.frames(6, split="train"), "train")
    (site / "zips").mkdir()
    for name, pattern in (("ANNOTATIONS", "annotations/*.json"), ("IMAGES", "val2017/*")):
        path = getattr(download, name).path
        with zipfile.ZipFile(site / path, "w") as archive:
            for file in site.glob(pattern):
                archive.write(file, file.relative_to(site))
        data = (site / path).read_bytes()
        monkeypatch.setattr(
            download, name, download.Archive(path, len(data), hashlib.sha256(data).hexdigest())
        )
    state = SimpleNamespace(site=site, requests=[], budget=10**9, per_request=10**9, ranges=True)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * state.ranges
            state.requests.append((self.path, start))
            data = (site / self.path[1:]).read_bytes()[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            sent = data[: min(state.budget, state.per_request)]
            state.budget -= len(sent)
            self.wfile.write(sent)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        mirror = f"http://127.0.0.1:{listener.server_port}"
        state.command = "download", "coco", "--mirror", mirror, "--to", tmp_path / "coco", "--source-images"
        yield state
        listener.shutdown()


def test_the_result_is_a_dataset_and_a_rerun_fetches_only_what_is_new(server, command, tmp_path):
    server.per_request = 3000  # the connection keeps dropping
    command(*server.command, 2)
    found = command("inspect", tmp_path / "coco")
    assert [split["images"] for split in found["splits"]] == [2, 3] and not found["problems"]
    server.requests, server.per_request = [], 10**9
    command(*server.command, 5)
    assert [path[:11] for path, _ in server.requests] == ["/train2017/"] * 3
    assert command("inspect", tmp_path / "coco", "--split", "train")["images"] == 5


@pytest.mark.parametrize("ranges", [True, False])
def test_a_stopped_download_continues(server, command, refusal, tmp_path, ranges):
    server.budget = download.ANNOTATIONS.size + 1000
    assert "the same command continues" in refusal(*server.command, 0)
    server.requests, server.budget, server.ranges = [], 10**9, ranges
    command(*server.command, 0)
    assert server.requests == [("/zips/val2017.zip", 1000 * ranges)]
    assert command("inspect", tmp_path / "coco")["problems"] == []


@pytest.mark.parametrize(("pattern", "cause"), [("zips/*", "SHA-256"), ("train2017/*", "cannot decode")])
def test_a_wrong_file_is_not_kept(server, refusal, tmp_path, pattern, cause):
    for file in server.site.glob(pattern):
        file.write_bytes(file.read_bytes()[:-900])
    assert cause in refusal(*server.command, 1)
    assert not list(tmp_path.glob("coco/archives/*val2017.zip.partial"))
    assert not list(tmp_path.glob(f"coco/{pattern.replace('zips/', 'archives/val')}"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("../escaped", b"x", "outside"), ("zeros", bytes(2**24), "times its size")],
    ids=["out", "big"],
)
def test_an_archive_neither_escapes_nor_explodes(tmp_path, name, data, cause):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    with pytest.raises(InputError, match=cause):
        unpack(tmp_path / "a.zip", tmp_path / "out", lambda name: True)
    assert [path.name for path in tmp_path.rglob("*")] == ["a.zip"]
