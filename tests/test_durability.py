"""No crash, full disk or failed process costs a checkpoint."""

import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from saving import MANIFEST, Marked, files, flip_bit, load, save
from support import PACELINE, assert_refused, errors, on, write_script

from paceline import PacelineError

pytestmark = pytest.mark.integration
TESTS = Path(__file__).parent


@pytest.mark.parametrize("mode", ["folder", "numbered", "background", "drop-in"])
def test_kill_at_every_moment_of_a_save_leaves_the_old_or_the_new(tmp_path, mode):
    job = subprocess.run([sys.executable, TESTS / "crasher.py", mode, tmp_path], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    outcomes = json.loads(job.stdout)
    assert len(outcomes) >= 15 and set(outcomes) == {"old", "new"}


def test_all_is_synced_before_the_commit_and_the_commit_before_returning(tmp_path):
    def script(accelerator):
        run, events, fsync, replace = Marked(accelerator), [], os.fsync, Path.replace
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda fd: (events.append(Path(f"/proc/self/fd/{fd}").readlink()), fsync(fd)))
            patch.setattr(Path, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
            run.save(1, tmp_path / "new" / "folder")
        return events

    (events,) = on(1, script)
    folder = tmp_path / "new" / "folder"
    (data,) = (each for each in folder.iterdir() if each.is_dir())
    before, after = events[: events.index("commit")], events[events.index("commit") :]
    assert {tmp_path, folder.parent, folder, data, *data.iterdir()} <= set(before)
    assert before[-1] == data.with_suffix(".pending") and folder in after


def test_one_process_cannot_write(tmp_path):
    def script(accelerator):
        run, limits = Marked(accelerator), resource.getrlimit(resource.RLIMIT_FSIZE)
        if accelerator.process_index == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            run.save(2, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    save(1, tmp_path)
    before = files(tmp_path)
    (message,) = set(errors(3, script))
    assert "On process 1" in message and "File too large" in message and str(tmp_path) in message
    assert files(tmp_path) == before and load(tmp_path) == 1


def in_own_mounts(*command):
    return subprocess.run(["unshare", "--map-root-user", "--mount", *map(str, command)], capture_output=True, text=True)


@pytest.mark.parametrize(("spoil", "phrase"), [("size=1m", "No space left"), ("ro", "Read-only file system")])
def test_full_or_read_only_disk(tmp_path, monkeypatch, spoil, phrase):
    if not shutil.which("unshare") or in_own_mounts("mount", "-t", "tmpfs", "disk", tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    text = f"""
        import subprocess, sys, pytest
        from saving import Marked, files
        from paceline import Accelerator, PacelineError

        def mount(*arguments):
            accelerator.wait_for_everyone()
            with accelerator.main_process_first():
                if accelerator.is_main_process:
                    subprocess.run(["mount", *arguments, disk], check=True)

        disk = sys.argv[1]
        accelerator = Accelerator(project_dir=disk, keep_checkpoints=1)
        run = Marked(accelerator)
        mount("-t", "tmpfs", "disk")
        first, before = run.save(1), files(disk)
        mount("-o", "remount,{spoil}")
        for attempt in (run.save, lambda n: run.save(n, first), lambda n: run.save(n, blocking=False).wait()):
            with pytest.raises(PacelineError, match="{phrase}"):
                attempt(2)
            assert run.load() == 1 and files(disk) == before
        mount("-o", "remount,rw,size=9m")
        run.save(3)
        print(run.load())
    """
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    (tmp_path / "disk").mkdir()
    job = in_own_mounts(*PACELINE, "launch", "-n", 2, write_script(tmp_path, text), tmp_path / "disk")
    assert (job.returncode, job.stdout.replace("\n", "")) == (0, "33"), job.stderr


def test_users_files_are_untouched(tmp_path):
    folder = tmp_path / "checkpoints" / "checkpoint_0"
    save(1, project_dir=tmp_path)
    own = ["model.safetensors", "manifest.json", "paceline-notes.pending", "logs/0-0.safetensors"]
    for name in own:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    save(2, folder)
    assert load(folder) == 2
    save(3, project_dir=tmp_path, keep_checkpoints=1)
    assert {name: (folder / name).read_text() for name in files(folder)} == dict(zip(own, own, strict=True))
    assert load(project_dir=tmp_path) == 3


def test_pruning_does_not_follow_a_link(tmp_path):
    save(1, tmp_path / "other run")
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "checkpoint_0").symlink_to(tmp_path / "other run")
    assert load(project_dir=tmp_path) == 1
    save(2, project_dir=tmp_path, keep_checkpoints=1)
    assert load(tmp_path / "other run") == 1


def numbers(project):
    return sorted(int(each.name.partition("_")[2]) for each in (project / "checkpoints").iterdir())


def test_numbers_go_on_after_a_resume(tmp_path):
    def script(accelerator, saves):
        run = Marked(accelerator)
        last = run.load()
        return last, [run.save(mark) for mark in saves][-1]

    options = {"project_dir": tmp_path, "keep_checkpoints": 2}
    assert on(2, script, range(6), **options)[0][0] is None
    assert numbers(tmp_path) == [4, 5]
    assert on(2, script, [6], **options) == [(5, str(tmp_path / "checkpoints" / "checkpoint_6"))] * 2
    assert numbers(tmp_path) == [5, 6] and load(**options) == 6
    on(1, script, range(7, 12), **options)
    assert numbers(tmp_path) == [10, 11] and load(**options) == 11


@pytest.mark.parametrize("damage", ["data", "manifest", "no manifest"])
def test_damaged_newest_is_reported_and_the_one_before_is_loaded_and_kept(tmp_path, damage):
    def script(accelerator):
        run = Marked(accelerator)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mark = run.load()
        run.save(2)
        return mark, [str(each.message) for each in caught]

    save(0, project_dir=tmp_path)
    newest = Path(save(1, project_dir=tmp_path))
    victim = next(newest.rglob("1-0.safetensors")) if damage == "data" else newest / MANIFEST
    victim.unlink() if damage == "no manifest" else flip_bit(victim)
    (mark, (warning,)), other = on(2, script, project_dir=tmp_path, keep_checkpoints=2)
    assert (mark, other) == (0, (0, [])) and victim.name in warning and "checkpoint_0 is loaded" in warning
    assert load(tmp_path / "checkpoints" / "checkpoint_0") == 0 and load(project_dir=tmp_path) == 2


def test_run_does_not_start_over_when_every_checkpoint_is_damaged(tmp_path):
    flip_bit(Path(save(1, project_dir=tmp_path)) / MANIFEST)
    assert_refused(2, lambda accelerator: Marked(accelerator).load(), MANIFEST, "no older one", project_dir=tmp_path)


def test_mismatch_does_not_fall_back(tmp_path):
    save(0, project_dir=tmp_path)
    on(1, lambda accelerator: Marked(accelerator, width=8).save(1), project_dir=tmp_path)
    assert_refused(2, lambda accelerator: Marked(accelerator).load(), "checkpoint_1", "0.weight", project_dir=tmp_path)


@pytest.mark.parametrize("name", ["run [1] *", "ünï code", "a::b", "deep/er/still"])
def test_folder_names(tmp_path, name):
    assert save(1, tmp_path / name) == str(tmp_path / name) and load(f"{tmp_path / name}/") == 1


def test_processes_that_do_not_share_the_folder(tmp_path):
    def script(accelerator):
        (tmp_path / str(accelerator.process_index)).mkdir()
        os.chdir(tmp_path / str(accelerator.process_index))
        Marked(accelerator).save(1, "/proc/self/cwd/checkpoint")

    assert_refused(2, script, "On process 1", "shared file system")
    assert files(tmp_path) == []


def test_copies_that_differ_are_not_mixed(tmp_path):
    def script(accelerator):
        run = Marked(accelerator)
        for tensor in run.tensors():
            tensor.detach().fill_(accelerator.process_index)
        accelerator.save_state(tmp_path)

    on(2, script)
    assert load(tmp_path) == 0


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        (lambda accelerator, folder: accelerator.save_state(), "needs a path"),
        (lambda accelerator, folder: accelerator.load_state(), "needs a path"),
        (lambda accelerator, folder: accelerator.save_state(""), "a path or a URL"),
        (lambda accelerator, folder: accelerator.save_state(7), "a path or a URL"),
        (lambda accelerator, folder: accelerator.save_state("nowhere://x"), "nowhere://"),
        (lambda accelerator, folder: accelerator.save_state(__file__), "FileExistsError"),
        (lambda accelerator, folder: accelerator.save_state(folder / str(accelerator.process_index)), "disagree"),
        (lambda accelerator, folder: accelerator.load_state(folder / "typo"), "There is no checkpoint"),
        (lambda accelerator, folder: accelerator.load_state(folder, skip=["optimiser"]), "one of models, optimizers"),
        (lambda accelerator, folder: accelerator.register_for_checkpointing(3), "lacks a state_dict"),
        (lambda accelerator, folder: type(accelerator)(keep_checkpoints=2), "project_dir"),
        (lambda accelerator, folder: type(accelerator)(project_dir=folder, keep_checkpoints=0), "1 or more"),
    ],
)
def test_bad_arguments(tmp_path, script, phrase):
    assert_refused(2, lambda accelerator: script(accelerator, tmp_path), phrase)
    assert files(tmp_path) == []


def test_saving_on_the_main_process_alone_is_an_error_not_a_hang(tmp_path):
    def script(accelerator):
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()

    assert_refused(2, script, "save_state", "wait_for_everyone")


def test_background_save_is_of_its_moment_and_load_waits_for_it(tmp_path):
    def script(accelerator):
        run = Marked(accelerator, width=1024)
        first = run.save(1, tmp_path, blocking=False)
        loaded = run.load(tmp_path)
        assert first.done() and first.wait() == str(tmp_path)
        for mark in (2, 3, 4):
            run.save(mark, blocking=False)
        return loaded, run.load(), run.load(tmp_path / "checkpoints" / "checkpoint_1")

    assert on(2, script, project_dir=tmp_path) == [(1, 4, 3)] * 2


@pytest.mark.parametrize("blocking", [True, False])
def test_background_failure_surfaces_at_the_next_save_which_is_still_made(tmp_path, blocking):
    def script(accelerator):
        run = Marked(accelerator)
        run.save(1, __file__, blocking=False)
        with pytest.raises(PacelineError, match=r"background save failed.*FileExistsError"):
            run.save(2, tmp_path, blocking=blocking)
        return run.load(tmp_path)

    assert on(2, script) == [2, 2]


def test_background_failure_is_not_hidden_by_a_bad_path():
    def script(accelerator):
        Marked(accelerator).save(1, __file__, blocking=False)
        with pytest.raises(PacelineError, match="background save failed"):
            accelerator.save_state("")

    on(2, script)


def test_background_failure_that_one_process_has_seen_is_not_raised_again(tmp_path):
    def script(accelerator):
        run = Marked(accelerator)
        pending = run.save(1, __file__, blocking=False)
        if accelerator.is_main_process:
            with pytest.raises(PacelineError):
                pending.wait()
        return run.save(2, tmp_path)

    assert on(2, script) == [str(tmp_path)] * 2


def test_child_that_is_forked_during_a_background_save_ends(tmp_path):
    def script(accelerator):
        run = Marked(accelerator, width=1024)
        run.save(1, tmp_path, blocking=False)
        child = multiprocessing.get_context("fork").Process(target=int, daemon=True)
        child.start()
        child.join(20)
        return child.exitcode

    assert on(2, script) == [0, 0]


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_for_a_background_save(tmp_path, monkeypatch, fails):
    text = """
        import sys, torch
        from saving import Marked
        from paceline import Accelerator

        log = open(sys.argv[2], "w")
        log.write("never closed")
        run = Marked(Accelerator(), width=1024)
        run.save(5, sys.argv[1], blocking=False)
        torch.distributed.destroy_process_group()
    """
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    folder = tmp_path / ("log" if fails else "state")
    command = [*PACELINE, "launch", "-n", "2", write_script(tmp_path, text), folder, tmp_path / "log"]
    job = subprocess.run(command, capture_output=True, text=True)
    assert (job.returncode, "A background save failed" in job.stderr) == (fails, fails), job.stderr
    assert (tmp_path / "log").read_text() == "never closed"
    assert fails or on(1, lambda accelerator: Marked(accelerator, width=1024).load(folder)) == [5]


def test_saving_from_an_exit_handler(tmp_path, monkeypatch):
    text = """
        import atexit, sys
        from saving import Marked
        from paceline import Accelerator

        atexit.register(Marked(Accelerator(), width=1024).save, 5, sys.argv[1])
    """
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    subprocess.run([sys.executable, write_script(tmp_path, text), tmp_path], check=True)
    assert on(1, lambda accelerator: Marked(accelerator, width=1024).load(tmp_path)) == [5]
