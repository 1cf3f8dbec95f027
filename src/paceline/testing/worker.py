"""The process that `paceline.testing.run` sends jobs to. It leaves each as a new process would find it."""

import gc
import os
import pickle
import secrets
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing import set_start_method
from multiprocessing.connection import Connection

import cloudpickle
import torch
import torch.distributed as dist

from paceline.config import environment
from paceline.config.errors import PacelineError
from paceline.runtime import world
from paceline.testing.pool import Job, Outcome


def serve(connection: Connection) -> None:
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        modules = len(sys.modules)
        connection.send(_perform(job))  # first, since leaving a GPU's group may wait for the other processes
        with suppress(PacelineError):
            world.leave()
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()  # a closed group keeps its threads until then
        if len(sys.modules) > modules:
            gc.freeze()  # so that later collections need not search what was imported


def _perform(job: Job) -> Outcome:
    environment.replace_all(job.variables)
    os.chdir(job.folder)
    sys.path[:] = job.import_path
    set_start_method(job.start_method, force=True)
    world.set_seed(secrets.randbits(63))
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    try:
        function, args, kwargs = pickle.loads(job.call)
        outcome = Outcome(cloudpickle.dumps(function(*args, **kwargs)))
        world.leave()  # reports a background save that has failed
        return outcome
    except BaseException as error:
        return Outcome(_portable(error, job.variables["RANK"]), time.time())


def _portable(error: BaseException, rank: str) -> bytes:
    note = f"Raised on process {rank}:\n{traceback.format_exc()}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = PacelineError(repr(error))
    copy.add_note(note)
    return bytes(cloudpickle.dumps(copy))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
