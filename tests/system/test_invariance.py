"""under(any load) == alone, on a real model, through real processes."""

from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from tests.support.cluster import Cluster, wait_until
from tests.system.traffic import Door, assert_same, mixed_requests, request

REQUESTS = 64
SMALL_POOL = {"kv_blocks": 18, "max_model_len": 192}
LOADS = [
    {"threads": 2, "max_num_batched_tokens": 256},
    {"threads": 1, "max_num_batched_tokens": 29},
]


@pytest.mark.parametrize(
    "quantization", ["int4", "int8", pytest.param("none", marks=pytest.mark.slow)]
)
def test_64_mixed_requests_at_once_get_the_bits_they_get_alone(smollm, quantization):
    prose = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(topics["types"][:6000]).ids
    # Its choices are seated in one block each and grow to four, which the small pool cannot hold.
    outgrows_the_pool = request(prose[:15], temperature=1.0, n=8, max_tokens=36, ignore_eos=True)
    requests = [*mixed_requests(REQUESTS - 1, text=prose, tokens=(2, 10)), outgrows_the_pool]
    # The prefix cache is salted by key, so a key for each request leaves it truly alone.
    keys = [f"key-{index}" for index in range(REQUESTS)]

    with Cluster(smollm).start(
        tokenizer={"api_key": keys}, worker={"quantization": quantization, "threads": 2}
    ) as cluster:
        doors = [Door(cluster.tokenizer, key) for key in keys]
        twins = [door.send(each) for door, each in zip(doors, requests, strict=True)]
        assert not any(twin.usage.cached_tokens for twin in twins)
        assert any(twin.prompt_logprobs for twin in twins)

        door = doors[0]
        for flags in LOADS:
            assert cluster.workers.pop().terminate() == 0
            cluster.add_worker(quantization=quantization, **SMALL_POOL, **flags).wait_ready()
            wait_until(lambda: [w.pid for w in door.workers()] == [cluster.worker.pid])
            cluster.wait_ready()
            before = {name: door.counter(name) for name in ("preemptions", "mixed_steps")}

            answers = door.together(requests)

            assert_same(answers, twins)
            assert any(answer.usage.cached_tokens for answer in answers)
            for name, count in before.items():
                door.wait_for_count(name, above=count)
            door.wait_until_idle()
        assert not door.fired_guards()
