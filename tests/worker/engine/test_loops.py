import inspect
import json
import random

import pytest
from tokenizers import Tokenizer

from steady_worker.engine.loops import LoopGuard

LENGTH = 512


def trips_at(tokens, length=LENGTH):
    guard = LoopGuard(length)
    for count, token in enumerate(tokens, 1):
        guard.add(token)
        if guard.tripped:
            return count
    return None


@pytest.mark.parametrize("period", [1, 2, 7, 170, 171, 400, 1500])
@pytest.mark.parametrize("lead", [0, 333])
def test_a_loop_trips_at_its_length_or_its_third_turn(period, lead):
    tokens = [*range(10_000, 10_000 + lead), *list(range(period)) * (3 + LENGTH // period)]
    assert trips_at(tokens) == lead + max(LENGTH, 3 * period)


def test_a_loop_of_near_loops_trips():
    assert trips_at(([0] * 400 + [1]) * 4) <= 4 * 401


def test_one_other_token_starts_the_count_again():
    runs = [[5] * (LENGTH - 1) + [1000 + turn] for turn in range(6)]
    assert trips_at([token for run in runs for token in run]) is None


def test_it_never_trips_without_a_real_loop():
    rng, tripped = random.Random(0), 0
    for _ in range(400):
        tokens = rng.choices([0, 1], [rng.randint(1, 6), 1], k=80)
        if count := trips_at(tokens, 12):
            tripped += 1
            tails = [tokens[:count][-max(12, 3 * period) :] for period in range(1, count // 3 + 1)]
            assert any(tail[period:] == tail[:-period] for period, tail in enumerate(tails, 1))
    assert tripped > 50


ORDINARY = {
    "table": "".join(f"| {row} | n/a | n/a | 0.00 | 0.00 | no |\n" for row in range(400)),
    "list": "".join(f"{item}. To be decided\n" for item in range(600)),
    "records": json.dumps([{"id": i, "tags": [], "on": False} for i in range(300)], indent=2),
    "matrix": "\n".join(str([int(i == j) for j in range(40)]) for i in range(40)),
    "code": inspect.getsource(json.encoder) + inspect.getsource(json.decoder),
    "a text and its copy": inspect.getsource(json.decoder) * 2,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_text_does_not_trip_it(smollm, name):
    tokens = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(ORDINARY[name]).ids
    assert len(tokens) > 4 * LENGTH
    assert trips_at(tokens) is None
