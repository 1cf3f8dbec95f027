"""Kills a two-process save with SIGKILL at one moment after another, and loads what is left.

Usage: crasher.py {folder,numbered,background,drop-in} FOLDER.
Jobs are forked, since each would spend seconds on importing.
A moment is just before a file operation of one process, so every state that the folder passes through is met.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import compat_runs
import torch
from saving import Marked, files

from paceline import Accelerator
from paceline.runtime import network, store
from paceline.testing.pool import job_variables

MODE, FOLDER = sys.argv[1], Path(sys.argv[2])
PATH = None if MODE == "numbered" else FOLDER
torch.optim.Adam([torch.zeros(1)]).step()  # imports much


def make_run():
    if MODE == "drop-in":
        return compat_runs.Marked()
    return Marked(Accelerator(project_dir=FOLDER, keep_checkpoints=1))


def job(function):
    """Each process's exit status: what `function` returned, or minus a signal."""
    server, pids = store.serve(network.listen("127.0.0.1")), []
    for rank in "01":
        if (pid := os.fork()) == 0:
            try:
                os.environ.update(job_variables(2, server.port), RANK=rank, LOCAL_RANK=rank)
                os._exit(function(make_run()))
            except BaseException:
                traceback.print_exc()
                os._exit(255)
        pids.append(pid)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def save(run, mark, victim=None, moment=None):
    moments = itertools.count()
    peers = run.accelerator.gather(torch.tensor([os.getpid()])).tolist()

    def watch(event, arguments):
        is_file_operation = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if is_file_operation and str(FOLDER) in str(arguments[0]) and next(moments) == moment:
            for pid in sorted(peers, key=os.getpid().__eq__):
                os.kill(pid, signal.SIGKILL)

    if run.accelerator.process_index == victim:
        sys.addaudithook(watch)
    saved = run.save(mark, PATH, **{"blocking": False} if MODE == "background" else {})
    if MODE == "background":
        saved.wait()
    return 0


job(lambda run: save(run, 1))
file_count, old, outcomes = len(files(FOLDER)), 1, []
for victim in (1, 0):
    for moment in itertools.count():
        new = old + 1
        statuses = job(lambda run: save(run, new, victim, moment))  # noqa: B023
        marks = job(lambda run: run.load(PATH))
        assert marks in ([old] * 2, [new] * 2), (victim, moment, marks, files(FOLDER))
        if statuses == [0, 0]:
            assert marks[0] == new and len(files(FOLDER)) == file_count, files(FOLDER)
            old = new
            break
        outcomes.append("new" if marks[0] == new else "old")
        old = marks[0]
        if moment % 2:  # else the next save meets this one's remains
            job(lambda run: save(run, old))  # noqa: B023
print(json.dumps(outcomes))
