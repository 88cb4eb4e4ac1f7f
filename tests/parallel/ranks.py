"""A group of real processes that stays up, and runs any function on all its ranks."""

import datetime
import multiprocessing
import os
import pickle
import sys
import traceback

import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
PATIENCE = 600 if torch.cuda.is_available() else 60
"""Seconds after which a rank counts as hung. On a GPU, it may be compiling kernels."""


def _serve(pipe, rank, size, backend, store):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while job := pipe.recv_bytes():
        try:
            function, arguments, keywords = pickle.loads(job)
            result = function(*arguments, **keywords)
        except Exception as error:
            error.add_note(f"on rank {rank}: {traceback.format_exc()}")
            result = error
        pipe.send_bytes(pickle.dumps(result))  # plain pickle copies tensors, where the pipe's own would share them
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, directory, backend="gloo"):
        # A fork server imports once for all ranks (checkpointing needs dynamo), but CUDA does not survive a fork.
        multiprocessing.set_forkserver_preload(["attnkit.parallel", "torch._dynamo"])
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, size, backend, directory / "store"))
            process.start()
            self.pipes.append(ours)
            self.processes.append(process)

    def attempt(self, function, *arguments, **keywords):
        """Each rank's result, or what it raised."""
        assert all(process.is_alive() for process in self.processes), "an earlier test hung or crashed the group"
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, keywords)))
        for rank, pipe in enumerate(self.pipes):
            if not pipe.poll(PATIENCE):
                self.close()
                raise TimeoutError(f"rank {rank} hangs in {function.__name__}")
        return [pickle.loads(pipe.recv_bytes()) for pipe in self.pipes]

    def run(self, function, *arguments, **keywords):
        """Each rank's result."""
        results = self.attempt(function, *arguments, **keywords)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def close(self):
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            if process.is_alive():
                pipe.send_bytes(b"")
        for process in self.processes:
            process.join(5)
            process.kill()
            process.join()
