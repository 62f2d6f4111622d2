"""Jobs in worker processes on this machine."""

import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from mechicl.progress import Progress
from mechicl.scheduling.job import Failures, Job


def in_workers(jobs: Sequence[Job], slots: list[str], progress: Progress) -> list[Failures]:
    # A process for each job, so that a crash costs one job. Forking saves the imports, but is
    # safe only without CUDA.
    context: Any = multiprocessing.get_context("spawn")
    if sys.platform == "linux" and slots[0] == "cpu":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__package__, "torch._dynamo"])  # optimisers import it
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for slot in slots:
        free.put(slot)
    threads = max(1, torch.get_num_threads() // len(slots))

    def supervise(job: Job) -> Failures:
        slot = free.get()
        try:
            with ProcessPoolExecutor(1, context, _stop_with_parent) as worker:
                return worker.submit(job.in_own_process, slot, threads).result()
        except BrokenProcessPool:
            return job.failed("Its process died, perhaps for lack of memory.")
        finally:
            free.put(slot)

    pool = ThreadPoolExecutor(len(slots))
    try:
        futures = [pool.submit(supervise, job) for job in jobs]
        return [future.result() for future in progress.over(as_completed(futures))]
    finally:
        pool.shutdown(cancel_futures=True)


def _stop_with_parent() -> None:
    """Otherwise a killed command's workers would live on, and keep its runs locked."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
