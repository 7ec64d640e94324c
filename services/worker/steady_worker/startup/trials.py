"""Passes run at start on scratch KV, to learn what a pass costs in time and in GPU memory."""

import time

import torch

from steady_worker.engine.drafts import PassCost
from steady_worker.runner import Pass, Runner, Sampling

PROMPT_TOKENS = 48
DRAWS = 8
REPEATS = 3
PATIENCE_SECONDS = 0.15  # for the repeats of one trial


def measure_cost(runner: Runner) -> PassCost:
    room = min(runner.capacity.batch_tokens, _scratch_tokens(runner))
    draws, prompt = min(DRAWS, room), min(PROMPT_TOKENS, room)
    _claim_scratch(runner, 0)
    many_tokens = _time(runner, prompt, 1)
    many_draws = _time(runner, draws, draws)
    one = _time(runner, 1, 1)
    # The floors keep a noisy timing from making rows look free.
    per_draw = max((many_draws - one) / max(1, draws - 1), one / 100)
    per_prompt_token = max((many_tokens - one) / max(1, prompt - 1), one / 1000)
    return PassCost(max(one - per_draw, 0), per_draw, per_prompt_token)


def run_largest_pass(runner: Runner) -> None:
    """A full batch over every slot, so that whatever kernels allocate has been allocated."""
    capacity, plan = runner.capacity, Pass()
    for slot in range(capacity.sequences):
        room = capacity.batch_tokens - len(plan.token_ids)
        count = min(_scratch_tokens(runner), room - min(capacity.sequences - slot, room) + 1)
        if room:
            _claim_scratch(runner, slot)
            plan.draw(plan.add(slot, 0, [0] * count) + count - 1)
    runner.run(plan)


def gpu_room(device: torch.device, free_at_start: int, utilization: float) -> int:
    """Bytes that this process may still take. Other programs' memory is not counted as ours."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * utilization) - (free_at_start - free))


def _scratch_tokens(runner: Runner) -> int:
    return min(runner.capacity.context, runner.kv_blocks * runner.kernels.block_size)


def _claim_scratch(runner: Runner, slot: int) -> None:
    runner.slots.begin(slot, Sampling())
    runner.slots.set_blocks(slot, 0, range(runner.kv_blocks))


def _time(runner: Runner, tokens: int, draws: int) -> float:
    plan = Pass()
    plan.add(0, 0, [position % runner.vocab_size for position in range(tokens)])
    for row in range(tokens - draws, tokens):
        plan.draw(row)
    runner.run(plan)  # a first run pays for compilers and page faults
    times: list[float] = []
    while len(times) < REPEATS and sum(times) < PATIENCE_SECONDS:
        started = time.perf_counter()
        runner.run(plan)
        times.append(time.perf_counter() - started)
    return min(times)
