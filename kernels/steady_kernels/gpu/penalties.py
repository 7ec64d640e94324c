"""Biases, penalties and bans, applied to a copy of the rows of logits that have any."""

from collections import namedtuple
from dataclasses import fields
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from steady_kernels.buffers import Draws, Samples, SamplingTables
from steady_kernels.gpu.primitives import INFINITY, View, address, view

_IN_PROMPT = tl.constexpr(1 << 30)  # in a tally; the lower bits count an id's uses in the output

_TUPLES: dict[type, Any] = {
    kind: namedtuple(kind.__name__, [field.name for field in fields(kind)])  # type: ignore[misc]
    for kind in (SamplingTables, Draws, Samples)
}


def as_argument(buffers: SamplingTables | Draws | Samples) -> Any:
    """The same fields for a kernel: tables become views, and `rows` its count."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.count
        return view(value) if value.dim() == 2 else value

    return _TUPLES[type(buffers)](*(convert(getattr(buffers, f.name)) for f in fields(buffers)))


@triton.jit
def adjust(
    logits: View,
    tables: tl.tuple,
    draws: tl.tuple,
    adjusted: View,
    tallies: View,
    is_adjusted: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program a row. Barriers part the passes, as each reads what other threads wrote."""
    row = tl.program_id(0)
    if row >= tl.load(draws.rows):
        return
    slot, position = tl.load(draws.slots + row), tl.load(draws.positions + row)
    repetition = tl.load(tables.repetition_penalty + slot)
    presence = tl.load(tables.presence_penalty + slot)
    frequency = tl.load(tables.frequency_penalty + slot)
    penalized = (repetition != 1) | (presence != 0) | (frequency != 0)
    biases, mask_row = tl.load(tables.bias_count + slot), tl.load(draws.mask_rows + row)
    early = position < tl.load(tables.first_stop_position + slot)
    bans = tl.where(early, tl.load(tables.stop_count + slot), 0)
    needed = penalized | (biases > 0) | (mask_row >= 0) | (bans > 0)
    needed &= tl.load(draws.forced_ids + row) < 0
    tl.store(is_adjusted + row, needed.to(tl.int32))
    if not needed:
        return

    source, target = address(logits, row, 0), address(adjusted, row, 0)
    tally, block = address(tallies, row, 0), tl.arange(0, BLOCK)
    for first in range(0, vocab, BLOCK):
        ids = first + block
        tl.store(target + ids, tl.load(source + ids, ids < vocab), ids < vocab)
        tl.store(tally + ids, 0, (ids < vocab) & penalized)
    tl.debug_barrier()

    for first in range(0, biases, BLOCK):
        ids, known = _listed_ids(tables.bias_ids, slot, first + block, biases, vocab)
        bias = tl.load(address(tables.bias_values, slot, 0) + first + block, known)
        tl.store(target + ids, tl.load(source + ids, known) + bias, known)
    prompt_length = tl.load(tables.prompt_length + slot)
    for first in range(0, tl.where(penalized, position, 0), BLOCK):
        ids, known = _listed_ids(tables.history, slot, first + block, position, vocab)
        in_prompt = first + block < prompt_length
        tl.atomic_or(tally + ids, _IN_PROMPT, known & in_prompt, sem="relaxed")
        tl.atomic_add(tally + ids, 1, known & ~in_prompt, sem="relaxed")
    tl.debug_barrier()

    allowed = address(draws.masks, mask_row, 0)
    for first in range(0, vocab, BLOCK):
        ids = first + block
        x = tl.load(target + ids, ids < vocab)
        uses = tl.load(tally + ids, (ids < vocab) & penalized, 0, cache_modifier=".cg")
        x = tl.where(uses > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        uses &= _IN_PROMPT - 1
        x = tl.where(uses > 0, x - (presence + frequency * uses.to(tl.float32)), x)
        words = tl.load(allowed + ids // 32, (ids < vocab) & (mask_row >= 0), other=-1)
        tl.store(target + ids, tl.where((words >> ids % 32) & 1 == 1, x, -INFINITY), ids < vocab)
    tl.debug_barrier()

    for first in range(0, bans, BLOCK):
        ids, known = _listed_ids(tables.stop_ids, slot, first + block, bans, vocab)
        tl.store(target + ids, -INFINITY, known)


@triton.jit
def _listed_ids(
    table: View, slot: tl.tensor, places: tl.tensor, count: tl.tensor, vocab: tl.tensor
) -> tl.tensor:
    ids = tl.load(address(table, slot, 0) + places, places < count, other=-1)
    return ids, (ids >= 0) & (ids < vocab)
