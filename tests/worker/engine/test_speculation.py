import random

import pytest

from steady_worker.engine.drafts import Drafter, PassCost
from steadyserve.internal.v1 import sequence_pb2 as pb
from tests.support.engine_runs import alone, load_worker, prompt, together
from tests.support.simulation import make_spec

CPU_LIKE = PassCost(fixed=0.005, per_draw=0.001, per_prompt_token=0.001)
EXTRAS = [
    {},
    {"frequency_penalty": 0.1, "repetition_penalty": 1.02},
    {"top_k": 3, "top_p": 0.98},
    {"stop_ids": [41], "min_tokens": 30},
    {"loop_tokens": 12},
    {"grammar": "start: /(I{1,9}J){8}/"},
    {"prompt_logprobs": 1},
]


def repetitive(temperature, seed, extras):
    """It draws from two tokens, so drafts are often right and often wrong."""
    bias = {40: 30.0, 41: 28.0}  # I and J
    parameters = {"temperature": temperature, "seed": seed, "logit_bias": bias, "logprobs": 2}
    return make_spec(prompt(20, seed), 70 + seed, **parameters | extras)


@pytest.mark.parametrize("temperature", [0.0, 0.7, 2.0])
def test_speculation_changes_no_bit(worker, speculating, temperature):
    specs = [repetitive(temperature, seed, extras) for seed, extras in enumerate(EXTRAS)]
    twins = [alone(worker, spec) for spec in specs]
    assert worker.hello.numerics == speculating.hello.numerics

    for spec, twin in zip(specs, twins, strict=True):
        answers, counters = together(speculating, [spec])
        assert answers == [twin]
        assert counters["draft_tokens_accepted"]
    for limits in ({}, {"kv_blocks": 10}):
        answers, counters = together(speculating, specs, **limits)
        assert answers == twins
        assert 0 < counters["draft_tokens_accepted"] < counters["draft_tokens"]
    assert counters["preemptions"]


def test_drafts_stay_inside_the_token_budget_and_max_tokens(folder):

    small = load_worker(folder, speculative_tokens=8, max_num_batched_tokens=8)
    specs = [make_spec([5] * 9, tokens, logit_bias={5: 100.0}) for tokens in (1, 2, 33, 50)]

    answers, counters = together(small, specs)

    assert answers == [
        pb.Progress(token_ids=[5] * tokens, finish=pb.FINISH_LENGTH) for tokens in (1, 2, 33, 50)
    ]
    assert counters["draft_tokens_accepted"] and not counters["step_errors"]


def passes_and_rows(known, text, streams=1):
    """What it takes to write `text` with the drafter's help."""
    tokens, passes, rows = list(known), 0, 0
    drafter, whole = Drafter(tokens), [*known, *text]
    while len(tokens) < len(whole):
        drafts = drafter.propose(8, CPU_LIKE.least_chance(streams))
        passes, rows = passes + 1, rows + 1 + len(drafts)
        for draft in [*drafts, None][: len(whole) - len(tokens)]:
            tokens.append(whole[len(tokens)])
            drafter.observe()
            if tokens[-1] != draft:
                break
    return passes, rows


def cost(passes, rows):
    return passes * CPU_LIKE.fixed + rows * CPU_LIKE.per_draw


def test_an_edited_copy_takes_under_half_the_time():
    rng = random.Random(0)
    original = rng.choices(range(500), k=600)
    edited = [token if rng.random() > 0.04 else 999 for token in original]
    assert cost(*passes_and_rows(original, edited)) < cost(600, 600) / 2


@pytest.mark.parametrize("words", [8, 50, 5000])
def test_it_backs_off_where_matches_mislead(words):
    text = random.Random(0).choices(range(words), k=2000)
    assert cost(*passes_and_rows(text[:1000], text[1000:])) < 1.03 * cost(1000, 1000)


def test_a_full_batch_tries_no_drafts():
    assert passes_and_rows(range(100), range(100), streams=64) == (100, 100)
