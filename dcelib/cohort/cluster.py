"""Jobs on Dask: this machine's cores, or a scheduler's workers.

Dask places a task without regard to the memory that it will need, so each job is submitted to one worker,
and only when that worker has room for it.
"""

import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import dask.config
import psutil
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, wait
from distributed.system import MEMORY_LIMIT

from dcelib._utils.progress import show_progress
from dcelib.cohort.failure import Failure
from dcelib.cohort.table import Row
from dcelib.cohort.work import Job, Outcome, run_job
from dcelib.errors import InputError

POLL_INTERVAL_S = 1
MAX_ATTEMPTS = 3  # of a job whose worker dies; the last runs with the memory to itself
LOCAL_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # These only feed the dashboard and the logs.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    # Dask's setting makes malloc return every large array to the system, and fault its pages in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}
WORKER_PRELOAD = """
import signal
from dcelib._utils.startup import configure_process, import_libraries
# A terminal sends Ctrl-C to every process. The client stops the workers, which would each print a traceback.
signal.signal(signal.SIGINT, signal.SIG_IGN)
configure_process()
import_libraries("dcelib.pipeline.analysis", "dcelib.report", "dcelib.cohort")
"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Worker:
    """A worker's capacity. Workers with the same `memory_pool` share its `memory_bytes`."""

    thread_count: int
    memory_pool: str
    memory_bytes: float


def run_jobs(
    jobs: Sequence[Job],
    record_outcome: Callable[[Row, Outcome], None],
    scheduler: str | None = None,
    worker_count: int | None = None,
) -> None:
    """Run `jobs` on `scheduler` or on local processes, and record each outcome as it arrives."""
    local_memory = min(MEMORY_LIMIT, psutil.virtual_memory().available)
    worker_count = worker_count or min(CPU_COUNT, local_memory // min(job.memory_bytes for job in jobs))
    pending = sorted(jobs, key=lambda job: -job.memory_bytes)
    running: dict[Future, tuple[str, Job]] = {}
    death_counts: Counter[Row] = Counter()
    is_waiting = False
    with (
        _connect(scheduler, max(1, min(worker_count, len(jobs)))) as client,
        show_progress(None, "Studies", len(jobs), "study") as progress,
    ):
        while pending or running:
            workers = _list_workers(client, None if scheduler else local_memory)
            for future, (address, job) in list(running.items()):
                if address in workers and not future.done():
                    continue
                del running[future]
                if outcome := _get_outcome(future):
                    record_outcome(job.row, outcome)
                    progress.update()
                    continue
                future.cancel()
                death_counts[job.row] += 1
                if death_counts[job.row] == MAX_ATTEMPTS:
                    reason = "Every worker that tried this study died, most likely for lack of memory."
                    record_outcome(job.row, Failure(reason))
                    progress.update()
                else:
                    is_last = death_counts[job.row] == MAX_ATTEMPTS - 1
                    pending.append(replace(job, memory_bytes=sys.maxsize) if is_last else job)
            for address, job in assign_jobs(pending, list(running.values()), workers):
                pending.remove(job)
                running[client.submit(run_job, job, workers=[address], pure=False)] = address, job
            if scheduler and not workers and not is_waiting:
                logger.warning("Waiting for workers to join the scheduler.")
            is_waiting = not workers
            progress.set_postfix_str(f"workers: {len(workers)}", refresh=False)
            if running:
                with suppress(TimeoutError, CancelledError):
                    wait(list(running), POLL_INTERVAL_S, "FIRST_COMPLETED")
            elif pending:
                time.sleep(POLL_INTERVAL_S)


def assign_jobs(
    pending: Sequence[Job], running: Sequence[tuple[str, Job]], workers: Mapping[str, Worker]
) -> list[tuple[str, Job]]:
    """Return (worker address, job) for each pending job that a free thread has the memory to start.

    A job that exceeds every memory pool runs alone in the largest, since its estimate is an upper bound.
    """
    largest_pool = max((worker.memory_bytes for worker in workers.values()), default=0)
    free_threads = {address: worker.thread_count for address, worker in workers.items()}
    free_bytes = {worker.memory_pool: worker.memory_bytes for worker in workers.values()}

    def reserve_capacity(address: str, job: Job) -> None:
        free_threads[address] -= 1
        free_bytes[workers[address].memory_pool] -= job.memory_bytes

    for address, job in running:
        reserve_capacity(address, job)
    assignments = []
    for job in pending:
        if not (addresses := [address for address, count in free_threads.items() if count > 0]):
            break
        address = max(addresses, key=lambda name: (free_bytes[workers[name].memory_pool], free_threads[name]))
        if min(job.memory_bytes, largest_pool) <= free_bytes[workers[address].memory_pool]:
            reserve_capacity(address, job)
            assignments.append((address, job))
    return assignments


@contextmanager
def _connect(scheduler: str | None, worker_count: int) -> Iterator[Client]:
    """Yield a client of `scheduler`, or of `worker_count` single-threaded local processes."""
    with ExitStack() as stack:
        if scheduler is None:
            stack.enter_context(dask.config.set(LOCAL_CONFIG))
            # Dask exports the workers' thread limits here too, which would slow the caller's later work.
            for name in dask.config.get("distributed.nanny.pre-spawn-environ").keys() - os.environ.keys():
                stack.callback(os.environ.pop, name, None)
            local = LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                security=True,  # one-off keys: otherwise any user of this machine could send it code to run
                dashboard_address="127.0.0.1:0",  # Dask binds a port even with no dashboard behind it
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # Dask would stop a large scan at its even share of the memory
                silence_logs=logging.CRITICAL,
                env={"TQDM_DISABLE": "1"},
                preload=[WORKER_PRELOAD],
            )
            stack.enter_context(local)
        try:
            client = Client(local if scheduler is None else scheduler)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Could not connect to the Dask scheduler ({error}). Check that it is running, and that the "
                "address is the one it printed, such as tcp://host:8786.",
                "scheduler",
            ) from None
        yield stack.enter_context(client)


def _list_workers(client: Client, shared_memory_bytes: int | None) -> dict[str, Worker]:
    """Return the workers by address. Each has its own memory limit, unless they share this machine's."""
    try:
        workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
    except OSError, AttributeError:  # a client that has lost its scheduler sets it to None
        raise InputError("The connection to the scheduler was lost. Run the same command again.") from None
    return {
        address: Worker(info["nthreads"], "local", shared_memory_bytes)
        if shared_memory_bytes
        else Worker(info["nthreads"], address, info["memory_limit"] or math.inf)
        for address, info in workers.items()
    }


def _get_outcome(future: Future) -> Outcome | None:
    """Return the job's outcome, or None if its worker died first."""
    try:
        return future.result(POLL_INTERVAL_S * 10) if future.done() else None
    except KilledWorker, CancelledError, TimeoutError:
        return None
    except Exception as error:  # the worker could not load the job
        name = type(error).__name__
        return Failure(
            f"The worker raised {name}. Install one dcelib version everywhere.", f"{name}: {error}"
        )
