"""Processes that stay up as one gloo group for many tests, since starting them takes far longer than a test."""

import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from moe.training import strategy

# Children fork from a clean process that has done the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["moe.training.run", "moe.verify.verification", "torch._dynamo", "tests.support"])


class Ranks:
    def __init__(self, size, folder):
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            self.pipes.append(ours)
            self.processes.append(CONTEXT.Process(target=_serve, args=(theirs, rank, size, folder), daemon=True))
            self.processes[-1].start()

    @property
    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def run(self, function, *arguments):
        """Every rank's result."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, 200)
            error, result = ready[0].recv() if ready else ("No answer.", None)
            if error:
                self.close()  # the other ranks may be waiting for this one
                raise AssertionError(error)
            results[ready[0]] = result
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(pipe, rank, size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GROUP_RANK="0")
    torch.set_num_threads(1)
    gc.freeze()  # a collection would copy the pages that the ranks share
    # With few cores, a gloo thread that wakes would take the core from the holder of its lock, and spin.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    strategy.build_meshes = functools.cache(strategy.build_meshes)  # every new mesh would leave threads behind
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
