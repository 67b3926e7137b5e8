"""The command on an object store and on a web server, both on loopback."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import tensorkeep as tk

from support.buckets import bucket, minio  # noqa: F401
from support.command import run
from support.pickled import torch_bytes

STATE = {"w": torch.arange(9000.0), "b": torch.ones(2)}


@pytest.fixture
def site(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def list_directory(self, _):
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_a_file_and_a_folder_on_a_web_server(site, tmp_path):
    torch.save(STATE, tmp_path / "file")
    tk.save(STATE, tmp_path / "folder", max_file_size="16 KiB")
    for url in (f"{site}/file?key=secret", f"{site}/folder", f"{site}/folder/"):
        for words in (["inspect", url], ["verify", url], ["convert", url, tmp_path / "out"]):
            assert "secret" not in "".join(run(*words, code=0)[1:])
        run("diff", url, tmp_path / "out", code=0)


def test_conversions_within_a_bucket(bucket):  # noqa: F811
    bucket.put("old.pt", torch_bytes(STATE))
    shards = ["--max-file-size", "16KiB"]
    for number, flags in enumerate([[], shards, ["--to", "torch"], ["--to", "npz"], ["--to", "safetensors", *shards]]):
        for _ in range(2):  # and over itself
            run("convert", f"{bucket.url}/old.pt", dest := f"{bucket.url}/{number}", *flags, code=0)
        run("diff", f"{bucket.url}/old.pt", dest, code=0)
        assert run("verify", dest, "--json", code=0).json["tensors"] == 2


def test_a_series_in_a_bucket(bucket):  # noqa: F811
    with tk.Series(root := f"{bucket.url}/run") as series:
        for step in (1, 2, 4):
            series.save(step, {"frozen": torch.ones(1 << 20)}, metrics={"loss": 1 / step})
    steps = run("inspect", root, "--json", code=0).json["steps"]
    assert [step["metrics"] for step in steps] == [{"loss": 1.0}, {"loss": 0.5}, {"loss": 0.25}]
    assert all(step["new_bytes"] == step["stored_bytes"] for step in steps)
    assert "3 of 3 steps OK" in run("verify", root, code=0).out
