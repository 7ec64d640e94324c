"""Each fault is caught, and every request that did not cause it finishes unchanged."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from steady_common.errors import ExitCode
from tests.support.cluster import Cluster, wait_until
from tests.system import faults
from tests.system.traffic import Door, assert_same, mixed_requests, request

BYSTANDERS = mixed_requests(12, tokens=(20, 40), constrained=True)


def victim(seed):
    return request([1, 2, 3], seed, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return faults.Switches(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def running(tiny, switches):
    with Cluster(tiny).start(scheduler={"canary_interval": 500}, worker=switches.worker) as cluster:
        yield cluster, Door(cluster.tokenizer).alone(BYSTANDERS)


@pytest.fixture
def cluster(running, switches):
    cluster, _ = running
    switches.disarm(faults.WRONG_KERNEL)
    worker = cluster.worker
    wait_until(lambda: worker.process.poll() is not None or worker.probe(), "it to exit or serve")
    if worker.process.poll() is not None:
        worker.start()
    cluster.wait_ready()
    return cluster


@pytest.fixture
def twins(running):
    return running[1]


@pytest.fixture
def door(cluster):
    return Door(cluster.tokenizer)


@pytest.mark.parametrize(
    ("seed", "cause"),
    [
        (faults.NAN, "NaN"),
        (faults.NEGATIVE_ID, "vocabulary"),
        (faults.ID_PAST_VOCABULARY, "vocabulary"),
        (faults.RAISE, "an injected fault"),
    ],
)
def test_a_bad_row_fails_its_own_request_with_the_cause(door, twins, seed, cause):
    *answers, failed = door.together([*BYSTANDERS, victim(seed)])

    assert isinstance(failed, grpc.RpcError), failed
    assert failed.code() == grpc.StatusCode.INTERNAL
    assert cause in failed.details()
    assert_same(answers, twins)
    door.wait_until_idle()


def test_a_passing_nan_is_retried_and_changes_nothing(door, twins):
    retries = door.counter("not_finite_retries")

    answers = door.together([*BYSTANDERS, victim(faults.NAN_ONCE)])

    assert_same(answers, [*twins, door.send(victim(faults.NAN_ONCE))])
    door.wait_for_count("not_finite_retries", above=retries)


def test_only_the_request_that_kills_workers_is_failed(cluster, door, twins):
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(door.together, [*BYSTANDERS, victim(faults.DIE)])

        def restart_until_done():
            if cluster.worker.process.poll() is not None:
                cluster.worker.start()
            return outcome.done()

        wait_until(restart_until_done, "every request to end")
    *answers, failed = outcome.result()

    assert "ran alone" in failed.details()
    assert_same(answers, twins)


def keep_busy_until_exit(worker, door):
    """Returns the exit code, and the requests that were open then."""
    pool = ThreadPoolExecutor(1)
    for _ in range(200):
        wave = pool.submit(door.together, BYSTANDERS)
        wait_until(lambda: wave.done() or worker.process.poll() is not None)  # noqa: B023
        if worker.process.poll() is not None:
            return worker.process.returncode, wave
    pytest.fail("the worker was never stopped")


def test_a_kernel_that_turns_wrong_is_caught_by_the_canary(cluster, door, twins, switches):
    switches.arm(faults.WRONG_KERNEL)
    code, open_requests = keep_busy_until_exit(cluster.worker, door)

    assert code == ExitCode.QUARANTINED
    door.wait_for_count("canary_mismatches")
    switches.disarm(faults.WRONG_KERNEL)
    cluster.worker.start()
    assert not any(isinstance(answer, Exception) for answer in open_requests.result())
    assert_same(door.together(BYSTANDERS), twins)


def test_a_flipped_weight_bit_is_caught_by_the_checksum(tiny, twins, tmp_path):
    switches = faults.Switches(tmp_path, faults.SLOW)
    with Cluster(tiny).start(scheduler={"canary_interval": 0}, worker=switches.worker) as cluster:
        door = Door(cluster.tokenizer)
        switches.arm(faults.FLIP_BIT)
        code, open_requests = keep_busy_until_exit(cluster.worker, door)

        assert code == ExitCode.QUARANTINED
        assert "a weight has changed in memory" in cluster.worker.log
        cluster.worker.start()
        assert not any(isinstance(answer, Exception) for answer in open_requests.result())
        assert_same(door.together(BYSTANDERS), twins)
