"""Checks each row of logits, draws its token and takes its logprobs, all on the device.

Nothing is sorted. Tokens are compared by `rank_of`, and probability is summed in integers, so no
result depends on the order in which threads meet.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steady_kernels.buffers import MAX_TOP_LOGPROBS, Draws, RowStatus, Samples, SamplingTables
from steady_kernels.gpu.devices import Device
from steady_kernels.gpu.penalties import adjust, as_argument
from steady_kernels.gpu.primitives import (
    INFINITY,
    LOWEST_RANK,
    View,
    address,
    cdiv,
    power_of_two,
    rank_of,
    ranked_id,
    ranked_value,
    view,
)

_OK = tl.constexpr(RowStatus.OK.value)
_NOT_FINITE = tl.constexpr(RowStatus.NOT_FINITE.value)
_NOTHING_ALLOWED = tl.constexpr(RowStatus.NOTHING_ALLOWED.value)
_MOST_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
_UNIT_MASS = tl.constexpr(2.0**40)  # of the likeliest token; 2 ** 22 of them fit an int64
_BLOCK = 4096


def sample(
    device: Device, logits: Tensor, tables: SamplingTables, draws: Draws, out: Samples
) -> None:
    rows, vocab = draws.rows.limit, logits.shape[1]
    size = rows, cdiv(vocab, 16) * 16
    adjusted = view(device.scratch("adjusted logits", torch.float32, *size))
    tallies = view(device.scratch("tallies", torch.int32, *size))
    is_adjusted = device.scratch("is adjusted", torch.int32, rows)
    shared = view(logits), as_argument(tables), as_argument(draws), adjusted
    block = max(512, min(_BLOCK, power_of_two(vocab)))
    options = {"BLOCK": block, "num_warps": block // 256}
    device.launch(adjust, (rows,), *shared, tallies, is_adjusted, vocab, **options)
    device.launch(_sample, (rows,), *shared, is_adjusted, as_argument(out), vocab, **options)


@triton.jit
def _sample(
    logits: View,
    tables: tl.tuple,
    draws: tl.tuple,
    adjusted: View,
    is_adjusted: tl.tensor,
    out: tl.tuple,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(draws.rows):
        return
    slot, raw = tl.load(draws.slots + row), address(logits, row, 0)
    raw_best, broken, digest = _inspect(raw, vocab, tl.load(tables.hashed + slot) != 0, BLOCK)
    if broken:
        _report(out, row, _NOT_FINITE, -1)
        return
    tl.store(out.hashes + row, digest)

    token = tl.load(draws.forced_ids + row)
    if token < 0:
        source, best = raw, raw_best
        if tl.load(is_adjusted + row) != 0:
            source = address(adjusted, row, 0)
            best = tl.max(_lane_bests(source, vocab, -LOWEST_RANK, BLOCK))
        if ranked_value(best) == -INFINITY:
            _report(out, row, _NOTHING_ALLOWED, -1)
            return
        token = ranked_id(best)
        if tl.load(tables.temperature + slot) != 0:
            token = _draw(source, vocab, best, tables, slot, tl.load(draws.positions + row), BLOCK)
    _report(out, row, _OK, token)

    wanted = tl.load(tables.top_logprobs + slot)
    if wanted >= 0:
        peak = ranked_value(raw_best)
        mass = _mass_from(raw, vocab, LOWEST_RANK, peak, 1.0, BLOCK)
        log_mass = tl.log(mass.to(tl.float32) * (1 / _UNIT_MASS))
        chosen = tl.load(raw + token, token < vocab, other=-INFINITY)
        tl.store(out.logprobs + row, chosen - peak - log_mass)
        rank = raw_best
        for place in range(tl.minimum(wanted, _MOST_TOP)):
            if place > 0:
                rank = tl.max(_lane_bests(raw, vocab, rank, BLOCK))
            top_id = tl.where(place < vocab, ranked_id(rank), -1)
            tl.store(address(out.top_ids, row, 0) + place, top_id)
            logprob = ranked_value(rank) - peak - log_mass
            tl.store(address(out.top_logprobs, row, 0) + place, logprob)


@triton.jit
def _report(out: tl.tuple, row: tl.tensor, status: tl.constexpr, token: tl.tensor) -> None:
    tl.store(out.status + row, status)
    tl.store(out.token_ids + row, token)


@triton.jit
def _read(source: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Logits and their ranks. Ids past the vocabulary rank below every real one."""
    x = tl.load(source + ids, ids < vocab, other=-INFINITY)
    return x, rank_of(x, ids)


@triton.jit
def _inspect(raw: tl.tensor, vocab: tl.tensor, hashed: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The best rank, whether any logit is NaN or +inf, and the hash."""
    best = tl.full((BLOCK,), LOWEST_RANK, tl.int64)
    broken, digest = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.uint32)
    for first in tl.range(0, vocab, BLOCK, num_stages=3):
        ids = first + tl.arange(0, BLOCK)
        x, ranks = _read(raw, ids, vocab)
        best = tl.maximum(best, ranks)
        broken |= tl.where(x < INFINITY, 0, 1)
        if hashed:
            mixed = x.to(tl.uint32, bitcast=True) + ids.to(tl.uint32) * 0x9E3779B9
            mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6B
            mixed = (mixed ^ (mixed >> 13)) * 0xC2B2AE35
            digest += tl.where(ids < vocab, mixed ^ (mixed >> 16), 0)
    return tl.max(best), tl.max(broken) > 0, tl.sum(digest).to(tl.int32, bitcast=True)


@triton.jit
def _lane_bests(
    source: tl.tensor, vocab: tl.tensor, ceiling: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    best = tl.full((BLOCK,), LOWEST_RANK, tl.int64)
    for first in tl.range(0, vocab, BLOCK, num_stages=3):
        ranks = _read(source, first + tl.arange(0, BLOCK), vocab)[1]
        best = tl.maximum(best, tl.where(ranks < ceiling, ranks, LOWEST_RANK))
    return best


@triton.jit
def _tempered(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A tiny repetition penalty can make the peak +inf."""
    return tl.where(x == peak, 0.0, (x - peak) / temperature)


@triton.jit
def _mass_from(
    source: tl.tensor,
    vocab: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens whose rank is at least `floor`."""
    mass = tl.zeros((BLOCK,), tl.int64)
    for first in tl.range(0, vocab, BLOCK, num_stages=3):
        x, ranks = _read(source, first + tl.arange(0, BLOCK), vocab)
        shares = tl.exp(_tempered(x, peak, temperature)) * _UNIT_MASS
        mass += tl.where(ranks >= floor, shares, 0.0).to(tl.int64)
    return tl.sum(mass)


@triton.jit
def _top_k_floor(
    source: tl.tensor, vocab: tl.tensor, k: tl.tensor, best: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """A rank that exactly k tokens reach, by bisection. Ranks are distinct, so there is one."""
    low, high = tl.full((), LOWEST_RANK, tl.int64), best + 1
    reached, middle = vocab + k * 0, low
    if reached > k:
        middle = _likely_floor(source, vocab, tl.minimum(k, BLOCK), best, BLOCK)
    while reached > k:
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in tl.range(0, vocab, BLOCK, num_stages=3):
            ids = first + tl.arange(0, BLOCK)
            counts += ((_read(source, ids, vocab)[1] >= middle) & (ids < vocab)).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
        reached, middle = tl.where(count >= k, count, reached), _midpoint(low, high)
    return low


@triton.jit
def _likely_floor(
    source: tl.tensor, vocab: tl.tensor, k: tl.tensor, best: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The same among each lane's best, in registers. It is right unless two winners share one."""
    ranks = _lane_bests(source, vocab, -LOWEST_RANK, BLOCK)
    low, high = tl.full((), LOWEST_RANK, tl.int64), best + 1
    reached = BLOCK + k * 0
    while reached > k:
        middle = _midpoint(low, high)
        count = tl.sum((ranks >= middle).to(tl.int32))
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
        reached = tl.where(count >= k, count, reached)
    return low


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _draw(
    source: tl.tensor,
    vocab: tl.tensor,
    best: tl.tensor,
    tables: tl.tuple,
    slot: tl.tensor,
    position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The nucleus is never built. If a winner is outside it, so is every worse token: cut those
    and look again, under the same noise. That takes about 1 - ln(top_p) looks."""
    peak, temperature = ranked_value(best), tl.load(tables.temperature + slot)
    top_k, top_p = tl.load(tables.top_k + slot), tl.load(tables.top_p + slot)
    floor = _top_k_floor(source, vocab, tl.where(top_k > 0, top_k, vocab), best, BLOCK)
    nucleus = tl.full((), 0, tl.float64)
    if top_p < 1:
        mass = _mass_from(source, vocab, floor, peak, temperature, BLOCK)
        nucleus = top_p.to(tl.float64) * mass.to(tl.float64)
    token = position * 0 - 1
    while token < 0:
        token = _noisy_best(source, vocab, floor, best, tables, slot, position, BLOCK)
        if (top_p < 1) & (token != ranked_id(best)):
            floor = rank_of(tl.load(source + token), token) + 1
            better = _mass_from(source, vocab, floor, peak, temperature, BLOCK)
            token = tl.where(better.to(tl.float64) < nucleus, token, -1)
    return token


@triton.jit
def _noisy_best(
    source: tl.tensor,
    vocab: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    tables: tl.tuple,
    slot: tl.tensor,
    position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The id that wins under Gumbel noise. The best always takes part, so there is one."""
    temperature, min_p = tl.load(tables.temperature + slot), tl.load(tables.min_p + slot)
    seed = address(tables.seed, slot, 0)
    low, high = tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)
    key = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
    choice, quads = tl.load(tables.choice + slot), tl.arange(0, BLOCK // 4)
    zeros = tl.zeros_like(quads)
    winner = tl.full((BLOCK,), LOWEST_RANK, tl.int64)
    for first in range(0, vocab, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x, ranks = _read(source, ids, vocab)
        z = _tempered(x, ranked_value(best), temperature)
        kept = (ranks >= floor) & (tl.exp(z) >= min_p) & (z > -INFINITY) | (ranks == best)
        a, b, c, d = tl.philox(key, first // 4 + quads, position + zeros, choice + zeros, zeros)
        words = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (BLOCK,))
        uniform = ((words >> 9).to(tl.float32) + 0.5) * 2.0**-23
        noisy = rank_of(z - tl.log(-tl.log(uniform)), ids)
        winner = tl.maximum(winner, tl.where(kept, noisy, LOWEST_RANK))
    return ranked_id(tl.max(winner))
