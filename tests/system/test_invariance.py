"""under(any load) == alone, on a real model, through real processes."""

from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from tests.support.cluster import Cluster
from tests.system.traffic import Door, assert_same, mixed_requests

REQUESTS = 64
SMALL_POOL = {"kv_blocks": 24, "max_model_len": 256}
LOADS = {
    "first": {"threads": 2, "max_num_batched_tokens": 256},
    "second": {"threads": 1, "max_num_batched_tokens": 29},
}


@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
def test_64_mixed_requests_at_once_get_the_bits_they_get_alone(smollm, quantization):
    prose = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(topics["types"][:6000]).ids
    requests = mixed_requests(REQUESTS, text=prose, tokens=(3, 14))
    # The prefix cache is salted by key, so a key for each request leaves it truly alone.
    lone_keys = [f"alone-{index}" for index in range(REQUESTS)]
    twins = []

    for key, flags in LOADS.items():
        with Cluster(smollm).start(
            tokenizer={"api_key": [key, *lone_keys]},
            worker={"quantization": quantization, **SMALL_POOL, **flags},
        ) as cluster:
            if not twins:
                pairs = zip(lone_keys, requests, strict=True)
                twins = [Door(cluster.tokenizer, k).send(request) for k, request in pairs]
                assert not any(twin.usage.cached_tokens for twin in twins)
                assert any(twin.prompt_logprobs for twin in twins)
            door = Door(cluster.tokenizer, key)
            door.wait_until_idle()
            before = {name: door.counter(name) for name in ("preemptions", "mixed_steps")}

            answers = door.together(requests)

            assert_same(answers, twins)
            assert any(answer.usage.cached_tokens for answer in answers)
            for name, count in before.items():
                door.wait_for_count(name, above=count)
            door.wait_until_idle()
            assert not door.fired_guards()
