"""Workers and schedulers come and go under load, and nothing is lost or changed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from steady_common.errors import ExitCode
from steadyserve.v1.status_pb2 import WORKER_STATE_SERVING
from tests.support.cluster import Cluster, wait_until
from tests.system import faults
from tests.system.traffic import Door, assert_same, mixed_requests

REQUESTS = mixed_requests(12, tokens=(30, 90), constrained=True)


@contextmanager
def load(door, twins):
    """A caller for each request, who asks again and again and never retries."""
    done = threading.Event()

    def ask(request, twin):
        for _ in range(2000):
            assert_same([door.send(request)], [twin])
            if done.is_set():
                return
        raise AssertionError("the load ended before the test did")

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        callers = pool.map(ask, REQUESTS, twins)
        try:
            yield
        finally:
            done.set()
        list(callers)


def test_scaling_workers_and_restarting_schedulers_changes_nothing(tiny, tmp_path):
    switches = faults.Switches(tmp_path)
    with Cluster(tiny) as cluster:
        cluster.add_scheduler()
        cluster.start(worker=switches.worker)
        door = Door(cluster.tokenizer)
        twins = door.alone(REQUESTS)
        switches.arm(faults.SLOW)

        def spread():
            return sorted(
                sum(worker.state == WORKER_STATE_SERVING for worker in scheduler.workers)
                for scheduler in door.status().schedulers
            )

        with load(door, twins):
            extra = [cluster.add_worker(**switches.worker) for _ in range(2)]
            wait_until(lambda: spread() == [1, 2], "three workers, spread evenly")
            for scheduler in cluster.schedulers:
                assert scheduler.terminate() == ExitCode.OK
                scheduler.start()
                wait_until(lambda: spread() == [1, 2], "the workers to spread again")
            for worker in extra:
                assert worker.terminate() == ExitCode.OK
            wait_until(lambda: spread() == [0, 1], "one worker")

        door.wait_until_idle()
        assert not door.fired_guards()
