import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from steady_kernels.cpu import CpuKernels
from tests.kernels.cpu import cases

WEIGHT = cases.weight(cases.WEIGHTS["int8"])
X = cases.floats(100, 96)


def thread_seconds():
    return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}


def test_an_idle_pool_uses_no_cpu_and_ends_with_its_owner():
    gc.collect()
    others = thread_seconds().keys()
    kernels = CpuKernels(4)
    cases.linear(kernels, X, WEIGHT)
    before = {id: seconds for id, seconds in thread_seconds().items() if id not in others}
    time.sleep(0.5)
    after = thread_seconds()
    assert len(before) == 3
    assert sum(after[id] - seconds for id, seconds in before.items()) < 0.035  # a tick each

    del kernels
    gc.collect()
    while thread_seconds().keys() & before.keys():  # a joined thread is listed for a moment more
        time.sleep(0.001)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_many_threads_on_one_core_lose_no_task(kernels):
    def crowded():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # this thread, and those it starts
        crowd, outs = CpuKernels(16), torch.zeros(300, len(X), 96)
        packed = crowd.pack([WEIGHT])
        crowd.capture(lambda: [crowd.linear(X, packed, out, cases.live(len(X))) for out in outs])()
        return outs

    with ThreadPoolExecutor(1) as executor:
        assert (executor.submit(crowded).result() == cases.linear(kernels, X, WEIGHT)).all()


def test_callers_on_several_threads_take_turns(kernels):
    shared, expected = CpuKernels(2), cases.linear(kernels, X, WEIGHT)
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(lambda count: cases.linear(shared, X[:count], WEIGHT), range(1, 100))
        assert all(cases.same_bits(got, expected[: len(got)]) for got in results)
