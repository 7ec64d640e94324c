"""Overload and long runs leave nothing behind."""

import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from steadyserve.v1.inference_pb2 import GenerateStreamRequest
from tests.support.cluster import PATIENCE, Cluster
from tests.system import faults
from tests.system.traffic import Door, assert_same, mixed_requests

MIB = 1 << 20
RUNNING, WAITING = 8, 8


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return faults.Switches(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def cluster(tiny, switches):
    with Cluster(tiny) as cluster:
        yield cluster.start(
            tokenizer={"redis_url": cluster.add_redis().url},
            scheduler={"max_queue": WAITING, "audit_rate": 0.02},
            worker=switches.worker | {"max_num_seqs": RUNNING, "kv_blocks": 128},
        )


def memory(cluster):
    services = {name: getattr(cluster, name) for name in ("tokenizer", "scheduler", "worker")}
    return {name: psutil.Process(s.pid).memory_info().rss for name, s in services.items()}


def assert_flat(before, after, allowed):
    growth = {name: (after[name] - before[name]) / MIB for name in before}
    print("growth in MiB:", growth)
    assert max(growth.values()) < allowed, growth


def test_at_ten_times_capacity_the_rest_are_refused_and_the_admitted_finish(cluster, switches):
    door = Door(cluster.tokenizer)
    kinds = mixed_requests(RUNNING + WAITING, tokens=(20, 40))
    twins = door.alone(kinds) * 10
    switches.arm(faults.SLOW)
    sizes = []
    for _ in range(3):
        answers = door.together(kinds * 10)
        refused = [a for a in answers if isinstance(a, grpc.RpcError)]
        admitted = [i for i, a in enumerate(answers) if not isinstance(a, grpc.RpcError)]

        assert {error.code() for error in refused} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert len(admitted) >= WAITING // 2
        assert_same([answers[i] for i in admitted], [twins[i] for i in admitted])
        sizes.append(memory(cluster))
    switches.disarm(faults.SLOW)
    assert_flat(sizes[0], sizes[-1], allowed=16)


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=pytest.mark.slow)])
def test_requests_with_random_disconnects_leak_nothing_and_trip_no_guard(cluster, count):
    door = Door(cluster.tokenizer)
    kinds = mixed_requests(256, tokens=(4, 40), constrained=True)

    def ask(index):
        rng = random.Random(index)
        request = GenerateStreamRequest.FromString(rng.choice(kinds).SerializeToString())
        request.token_ids.ids.append(rng.randrange(256))
        stream = door.stub.GenerateStream(request, timeout=PATIENCE)
        pieces_to_read = rng.choice([0, 1, 2, 1000, 1000])
        try:
            return sum(1 for _ in zip(range(pieces_to_read), stream, strict=False))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            return 0
        finally:
            stream.cancel()

    def run(indices):
        with ThreadPoolExecutor(RUNNING) as pool:
            assert sum(map(bool, pool.map(ask, indices))) > len(indices) / 2
        door.wait_until_idle()
        return memory(cluster)

    warm = run(range(count // 4))
    assert_flat(warm, run(range(count // 4, count)), allowed=16)
    assert not door.fired_guards()
