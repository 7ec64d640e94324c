import random
from collections import Counter

from steady_worker.shell.placement import choose, moves


def test_a_worker_joins_the_emptiest_and_does_not_count_itself():
    assert choose({"a": ["1", "2"], "b": ["3"], "c": ["4", "5"]}, "new") == "b"
    assert choose({"a": ["me"], "b": ["3"]}, "me") == "a"


def test_workers_that_start_together_spread_out():
    chosen = Counter(choose({"a": [], "b": [], "c": []}, str(worker)) for worker in range(300))
    assert min(chosen.values()) > 70 and len(chosen) == 3


def test_the_fewest_moves_even_out_any_census_and_then_all_stay():
    rng = random.Random(0)
    for _ in range(300):
        homes = {str(w): f"s{rng.randrange(3)}" for w in range(rng.randrange(20))}
        schedulers = [f"s{index}" for index in range(rng.randint(3, 6))]

        def census(homes, schedulers=schedulers):
            return {s: [w for w in homes if homes[w] == s] for s in schedulers}

        moved = moves(census(homes))
        before = sorted(map(len, census(homes).values()))
        after = sorted(map(len, census(homes | moved).values()))
        assert after[-1] - after[0] <= 1
        assert len(moved) == sum(max(0, a - b) for a, b in zip(before, after, strict=True))
        assert not moves(census(homes | moved))
    assert not moves({})
