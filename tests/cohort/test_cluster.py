from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcelib.cohort.cluster import Worker, assign_jobs


@pytest.mark.parametrize("is_memory_shared", [False, True])
@given(
    st.lists(st.integers(1, 20), min_size=1),
    st.lists(st.tuples(st.integers(1, 4), st.integers(4, 16)), min_size=1),
)
def test_every_job_runs_and_no_memory_pool_is_overcommitted(is_memory_shared, sizes, capacities):
    workers = {
        str(index): Worker(threads, "local", 16) if is_memory_shared else Worker(threads, str(index), memory)
        for index, (threads, memory) in enumerate(capacities)
    }
    largest_pool = max(worker.memory_bytes for worker in workers.values())
    pending = [SimpleNamespace(index=index, memory_bytes=size) for index, size in enumerate(sizes)]
    running = []
    while pending:
        assignments = assign_jobs(pending, running, workers)
        running += assignments
        for _, job in assignments:
            pending.remove(job)
        assert running
        for address, worker in workers.items():
            assert sum(name == address for name, _ in running) <= worker.thread_count
            used = [
                job.memory_bytes for name, job in running if workers[name].memory_pool == worker.memory_pool
            ]
            assert sum(used) <= worker.memory_bytes or (len(used), worker.memory_bytes) == (1, largest_pool)
        running.pop(0)


def test_small_jobs_fill_the_memory_beside_a_large_one():
    workers = {address: Worker(1, "local", 10) for address in "abcd"}
    pending = [SimpleNamespace(memory_bytes=size) for size in (7, 7, 1, 1, 1, 1)]
    assert [job.memory_bytes for _, job in assign_jobs(pending, [], workers)] == [7, 1, 1, 1]
