"""Shards on a server, on a node's own disk, and with damaged samples."""

import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import BASICS, MICRO, MODEL, assert_same_tensors, final_tensors, icvit

from icvit import config as configs
from icvit.commands.inspect_run import inspect_run
from icvit.commands.train import pretrain
from icvit.data import storage
from icvit.data.damage import DamageLog, ReplacingDamaged
from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.method import Supervised
from icvit.packing.sources import open_sources


class RangeHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        server.requests.append(self.path)
        self.path = urlsplit(self.path).path  # it is also a proxy for itself
        path = Path(self.translate_path(self.path))
        if server.errors:
            return self.send_error(server.errors.pop())
        if self.path.endswith(".tar") and server.tar_errors:
            return self.send_error(server.tar_errors.pop())
        if not (wanted and server.ranges and path.is_file()):
            return super().do_GET()
        content = path.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
        server.sent.append(len(content))
        self.send_response(206 if content else 416)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)

    def do_HEAD(self):
        self.path = urlsplit(self.path).path
        return self.send_error(self.server.tar_errors.pop()) if self.server.tar_errors else super().do_HEAD()

    def send_header(self, name, value):
        if name != "Content-Length" or self.server.sizes:
            super().send_header(name, value)

    def end_headers(self):
        self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(data, monkeypatch):
    """Serves the folder of all sources on loopback."""
    pytest.importorskip("aiohttp", reason="the `remote` extra is not installed")
    monkeypatch.setattr(storage, "TRIES", 3)
    monkeypatch.setattr(storage, "BACKOFF", lambda _: 0)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeHandler, directory=Path(data[0]).parent)) as server:
        server.url, server.requests, server.errors = f"http://127.0.0.1:{server.server_port}", [], []
        server.ranges, server.sizes, server.tar_errors, server.sent, server.retry_after = True, True, [], [], ""
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_on_http_shards_equals_one_on_local_shards(server, sources, pretrained, tmp_path):
    addresses = [f"{server.url}/{source.name}" for source in sources]
    run = pretrain(*MICRO, "workers=2", "eval_every=0", data=addresses, out=tmp_path)
    assert_same_tensors(final_tensors(run), final_tensors(pretrained))
    assert [source.name for source in open_sources([server.url])] == ["bands", "cells", "radar"]


@pytest.mark.slow
def test_a_run_on_s3_shards_equals_one_on_local_shards(sources, pretrained, tmp_path):
    s3fs = pytest.importorskip("s3fs", reason="the `remote` extra is not installed")
    moto = pytest.importorskip("moto.server", reason="moto, the S3 server for tests, is not installed")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("AWS_") or "PROXY" in name.upper()]:
            patch.delenv(name)
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "EC2_METADATA_DISABLED": "true",
            "DEFAULT_REGION": "us-east-1",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            files = s3fs.S3FileSystem(skip_instance_cache=True)
            files.mkdir("lab")
            for number, source in enumerate(sources):
                files.put(source.address, f"lab/shards/{number}", recursive=True)
            icvit("pretrain", *MICRO, "workers=2", "eval_every=0", "--data", "s3://lab/shards", "--out", tmp_path)
        finally:
            server.stop()
    assert_same_tensors(final_tensors(tmp_path), final_tensors(pretrained))


def test_a_failing_server_is_asked_again_and_then_named(server, sources):
    (remote,) = open_sources([f"{server.url}/cells/"])
    server.errors = [503, 500]
    assert np.array_equal(remote.read(0, 0, [1]), sources[0].read(0, 0, [1])) and not server.errors
    for errors in ([503] * 3, [403]):
        server.errors = errors
        with pytest.raises(UserError, match=f"Could not read {server.url}/cells/train-000000.tar"):
            remote.read(0, 0, [1])
    server.ranges = False
    with pytest.raises(UserError, match="ignores range requests"):
        remote.read(0, 0, [1])
    with pytest.raises(UserError, match=r"has no manifest\.json"):
        open_sources([f"{server.url}/cell"])


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_does_not_make_a_shard_missing(status, server, sources, monkeypatch):
    pauses, remote = [], f"{server.url}/cells"
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("icvit.data.shards.REQUESTS_AT_A_TIME", 1)
    server.tar_errors, server.retry_after = [status] * 4, "7"  # for HEAD, and for the GET that follows it
    assert open_sources([remote])[0].table() == sources[0].table()
    assert pauses == [7, 7]
    for errors, message in (([status] * 99, str(status)), ([403] * 99, "credentials"), ([404] * 99, "is missing")):
        server.tar_errors = errors
        with pytest.raises(UserError, match=message) as error:
            open_sources([remote])
        assert ("pack the images again" in str(error.value)) == (message == "is missing")


def test_a_server_that_states_no_sizes_still_shows_a_cut_shard(server, sources):
    server.sizes, (shard, *_) = False, sources[0].manifest.shards
    assert open_sources([f"{server.url}/cells"])
    address = f"{server.url}/cells/{shard.name}.tar"
    assert [storage.has_size(address, shard.bytes + more) for more in (-1, 0, 1)] == [False, True, False]


def test_http_proxy_and_no_proxy_are_followed(server, sources, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    (remote,) = open_sources([f"{server.url}/cells"])
    assert np.array_equal(remote.read(0, 0, [1]), sources[0].read(0, 0, [1]))
    assert all(path.startswith(server.url) for path in server.requests)  # only a proxy is asked for whole addresses
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.requests.clear()
    open_sources([f"{server.url}/cells"])
    assert all(path.startswith("/cells/") for path in server.requests)


def test_the_hub_is_asked_for_a_plane_and_no_more(server, sources, monkeypatch):
    """The hub's own file system, with a repository's listing and address that lead to the local server."""
    from huggingface_hub import HfFileSystem

    shard = sources[0].manifest.shards[0]
    monkeypatch.setattr(HfFileSystem, "_repo_and_revision_exist", lambda *_: (True, None))
    monkeypatch.setattr(HfFileSystem, "info", lambda *_, **__: {"size": shard.bytes, "type": "file"})
    monkeypatch.setattr(HfFileSystem, "url", lambda *_: f"{server.url}/cells/{shard.name}.tar")
    for name, value in {
        "ENDPOINT": server.url,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    content = storage.read_range(f"hf://datasets/lab/cells/{shard.name}.tar", 512, 300)
    assert content == Path(sources[0].address, f"{shard.name}.tar").read_bytes()[512:812]
    assert server.sent == [300]


def test_the_hubs_retry_after_is_followed_and_ctrl_c_is_not_retried(monkeypatch):
    busy, pauses = OSError("Too many requests"), []
    busy.response = SimpleNamespace(status_code=429, headers={"Retry-After": "600"})
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(KeyboardInterrupt):
        storage._remote("memory://cells", mock.Mock(side_effect=[OSError(), OSError(), busy, KeyboardInterrupt()]))
    assert pauses == pytest.approx([0.1, 0.6, storage.LONGEST_PAUSE_SECONDS])


@pytest.mark.parametrize("address", ["pipe:touch ran", "pipe://touch ran", "$(touch ran)", "file://; touch ran"])
def test_an_address_is_never_a_command(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError):
        open_sources([address])
    assert not list(tmp_path.iterdir())


def test_staging_fetches_a_shard_once_and_keeps_within_its_cap(server, sources, tmp_path, monkeypatch):
    shards = sources[0].manifest.shards
    monkeypatch.setenv("ICVIT_STAGE", str(tmp_path))
    monkeypatch.setenv("ICVIT_STAGE_GB", str((shards[0].bytes + 1) / 1e9))
    remote = Source(f"{server.url}/cells")
    images = [remote.read(shard, slot, [0, 2]) for shard in (0, 1) for slot in range(4)]
    assert [server.requests.count(f"/cells/{shard.name}.tar") for shard in shards[:2]] == [1, 8]
    (copy,) = tmp_path.glob("*.staged")
    assert copy.read_bytes() == Path(sources[0].address, f"{shards[0].name}.tar").read_bytes()
    copy.write_bytes(b"spoilt")
    assert np.array_equal(remote.read(0, 0, [0, 2]), images[0])  # from the origin
    monkeypatch.delenv("ICVIT_STAGE")
    assert np.array_equal(images, [sources[0].read(shard, slot, [0, 2]) for shard in (0, 1) for slot in range(4)])


@pytest.fixture
def damaged(sources, tmp_path):
    """A source in which every channel of two train samples is damaged, and their ids."""
    folder = shutil.copytree(sources[0].address, tmp_path / "damaged")
    rows = pq.read_table(folder / "index" / "train-000000.parquet").take([3, 11])
    content = bytearray((folder / "train-000000.tar").read_bytes())
    for offset in np.concatenate(rows["offsets"].to_pylist()):
        content[offset + 20] ^= 0xFF
    (folder / "train-000000.tar").write_bytes(content)
    return folder, rows["id"].to_pylist()


@pytest.mark.slow
def test_damaged_samples_are_named_counted_and_replaced_alike_on_any_split(damaged, tmp_path):
    (folder, ids), settings = damaged, [*MICRO, "precision=fp64", "steps=9"]
    one = pretrain(*settings, data=[folder], out=tmp_path / "one")
    done = icvit("pretrain", *settings, "workers=1", "--data", folder, "--out", tmp_path / "two", processes=2)
    assert all(f"of '{name}' is damaged" in done.stderr for name in ids) and "left out: 2." in done.stderr
    assert inspect_run(one)["damaged_samples"] == inspect_run(tmp_path / "two")["damaged_samples"] == 2
    assert_same_tensors(final_tensors(tmp_path / "two"), final_tensors(one), 1e-9)
    with pytest.raises(UserError, match="More than max_damaged=1 samples are damaged"):
        pretrain(*settings, "max_damaged=1", "eval_every=0", data=[folder], out=tmp_path / "strict")


def test_a_replacement_brings_its_own_label(damaged, tmp_path):
    config = configs.load(FinetuneConfig, [*MODEL, *BASICS, "classifier.multi_label=false", "data.normalize=exposure"])
    config.resolve(0)
    batches = Supervised(config, open_sources([str(damaged[0])]), None, torch.device("cpu")).batches
    make = ReplacingDamaged(batches, batches.samples, DamageLog(tmp_path / "log", 2))
    for step in range(12):
        ((batch,),) = make(step)
        assert (batch.planes.std(dim=(1, 2, 3)) > 0.6).tolist() == (batch.targets == 1).tolist()  # 1 is `striped`
    assert len(list((tmp_path / "log").iterdir())) == 2
