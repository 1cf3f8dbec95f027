"""Checkpoints on S3, against moto's server on loopback, and on stand-ins for what other stores do differently."""

import gc
import json
import os
import re
import subprocess
import sys
import uuid
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import s3fs
import torch
from fixtures import make
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from resuming import Script
from safetensors.torch import load as load_bytes
from saving import MANIFEST, Marked, load, save
from support import PACELINE, assert_all_close, assert_refused, on, write_script
from test_accelerate_folders import from_accelerate

from paceline import Accelerator, PacelineError
from paceline.checkpoint.storage import folder_at
from paceline.config import environment
from paceline.testing import pool, run

pytestmark = pytest.mark.integration
SERVER = """
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0)
server.start()
print(server.get_host_and_port()[1], flush=True)
input()
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    log = tmp_path_factory.mktemp("moto") / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen([sys.executable, "-c", SERVER], stdin=-1, stdout=-1, stderr=errors, text=True) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        port = next(line for line in server.stdout if re.fullmatch(r"\d+\n", line)).strip()
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        yield s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        pool._stop_idle()  # their clients' threads would upset the forks of later tests
        server.kill()


@pytest.fixture
def bucket(store):
    store.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def test_training_resumes_on_other_processes(bucket):
    class Url(str):
        def __truediv__(self, name):
            return f"{self}/{name}"

    script = Script(is_noisy=False, epochs=1, blocking=False)
    saves, seen, end = on(2, script, Url(bucket), gradient_accumulation_steps=2)[0]
    resumed = on(3, script, None, f"{bucket}/0", gradient_accumulation_steps=2)
    assert_all_close([each[1:] for each in resumed], (seen[saves[0] :], end), 1e-9)


def test_one_folder_is_replaced_and_other_objects_stay(store, bucket):
    folder = f"{bucket}/run [1]"
    store.pipe_file(f"{folder}/notes.txt", b"mine")
    assert [save(mark, folder) for mark in (1, 2)] == [folder] * 2
    assert load(folder, 3) == 2 and len(store.find(bucket)) == 4 and store.cat_file(f"{folder}/notes.txt") == b"mine"


def test_numbering_pruning_and_falling_back(store, bucket):
    def script(accelerator):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return Marked(accelerator).load(), " ".join(str(each.message) for each in caught)

    options = {"project_dir": f"{bucket}/project/", "keep_checkpoints": 2}
    assert load(**options) is None
    newest = [save(mark, **options) for mark in range(3)][-1]
    assert [each[-1] for each in store.ls(f"{bucket}/project/checkpoints")] == ["1", "2"]
    assert load(**options) == 2
    name = min(json.loads(store.cat_file(f"{newest}/{MANIFEST}"))["files"])
    store.pipe_file(f"{newest}/{name}", store.cat_file(f"{newest}/{name}")[:-1] + b"?")
    mark, warning = on(2, script, **options)[0]
    assert mark == 1 and f"{name} does not match its checksum" in warning


def test_missing_bucket_is_an_error_and_is_not_made(store, bucket):
    assert_refused(2, lambda accelerator: Marked(accelerator).save(1, f"{bucket}-typo/run"), f"{bucket}-typo/run")
    assert not store.exists(f"{bucket}-typo")


def test_exit_waits_for_an_upload_in_several_parts(bucket, tmp_path, monkeypatch):
    text = """
        import sys
        from saving import Marked
        from paceline import Accelerator

        Marked(Accelerator(), width=3700).save(5, sys.argv[1], blocking=False)
    """
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    job = subprocess.run([*PACELINE, "launch", "-n", "2", write_script(tmp_path, text), bucket], capture_output=True)
    assert (job.returncode, job.stderr) == (0, b"")
    assert on(1, lambda accelerator: Marked(accelerator, width=3700).load(bucket)) == [5]


def test_save_model_and_accelerates_folder(store, bucket):
    on(2, lambda accelerator: accelerator.save_model(Marked(accelerator, 3).model, bucket))
    assert torch.equal(load_bytes(store.cat_file(f"{bucket}/model.safetensors"))["0.bias"], torch.full((128,), 3.0))
    store.put(str(make.HERE / "accelerate_1_16"), f"{bucket}/old", recursive=True)
    expected = on(2, from_accelerate, make.HERE / "accelerate_1_16")[0]
    assert_all_close(on(2, from_accelerate, f"{bucket}/old"), expected, 0)


class LikeHdfs(LocalFileSystem):
    """`rmdir` takes the contents too, and a rename onto a file does nothing."""

    protocol = "likehdfs"

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("likehdfs://"))

    def rmdir(self, path):
        self.rm(path, recursive=True)

    def mv(self, path, target):
        if not self.exists(target):
            super().mv(path, target)


def test_a_file_system_that_is_silent_about_contents_and_refusals_loses_nothing(tmp_path):
    fsspec.register_implementation("likehdfs", LikeHdfs, clobber=True)
    accelerator = Accelerator(project_dir=f"likehdfs://{tmp_path}", keep_checkpoints=1, tune=False)
    accelerator.prepare(torch.nn.Linear(1, 1))
    accelerator.save_state()
    (notes := tmp_path / "checkpoints" / "checkpoint_0" / "notes").touch()
    latest = accelerator.save_state()
    assert list(notes.parent.iterdir()) == [notes]
    with pytest.raises(PacelineError, match="cannot replace"):
        accelerator.save_state(latest)
    assert accelerator.load_state() == latest


class LikeAzure(LocalFileSystem):
    """adlfs on an account with real folders, when the server is slow to copy."""

    protocol, async_impl, mirror_sync_methods = ("likeazure", "abfs"), True, False

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("likeazure://"))

    def _open(self, path, mode, **options):
        return Upload(self, path, mode) if mode == "wb" else super()._open(path, mode, **options)

    def cp_file(self, path, target):
        Path(target).write_bytes(b"")

    def rm_file(self, path):
        (os.rmdir if self.isdir(path) else os.remove)(path)

    def rmdir(self, path):
        pass


class Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            Path(self.path).write_bytes(self.buffer.getvalue())
        return final


@pytest.fixture
def like_azure(tmp_path):
    fsspec.register_implementation("likeazure", LikeAzure, clobber=True)
    return f"likeazure://{tmp_path}"


def test_a_store_with_slow_copies_and_real_folders_loses_and_leaves_nothing(like_azure, tmp_path):
    marked = Marked(Accelerator(project_dir=like_azure, keep_checkpoints=1, tune=False))
    marked.save(1)
    marked.save(3, marked.save(2))
    (kept,) = (tmp_path / "checkpoints").iterdir()
    assert marked.load() == 3 and len(list(kept.iterdir())) == 2


def test_a_copy_that_breaks_off_leaves_the_old_file(like_azure, tmp_path):
    (tmp_path / "old").write_bytes(b"whole")
    with pytest.raises(FileNotFoundError):
        folder_at(like_azure).replace("unreadable", "old")
    gc.collect()
    assert (tmp_path / "old").read_bytes() == b"whole"


def test_gcsfs_is_not_given_what_looks_like_a_version():
    with mock.patch("fsspec.url_to_fs", return_value=(LocalFileSystem(), "bucket/run#1/")) as url_to_fs:
        assert folder_at("gs://bucket/run#1").location == "gs://bucket/run#1"
    url_to_fs.assert_called_once_with("gs://bucket/run#1/")


def test_loading_on_hosts_that_have_no_local_ranks(bucket):
    def script():
        environment.replace_all({name: value for name, value in os.environ.items() if not name.startswith("LOCAL_")})
        with mock.patch("socket.gethostname", lambda: f"host {os.environ['RANK']}"):
            return Marked(Accelerator()).load(bucket)

    save(1, bucket)
    assert run(script, 2) == [1, 1]
