"""A capture reads counts, positions, block tables and routing when it is replayed."""

import gc
from dataclasses import replace

import pytest
import torch

from steady_kernels.buffers import Batch
from steady_kernels.cpu import CpuKernels
from steady_kernels.shapes import AttentionShape, Routing
from steady_kernels.weights import ExpertWeights
from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import WEIGHTS, floats, ints, live, same_bits

LIMIT, WIDTH = 40, 64
SHAPE = AttentionShape(2, 1, 32, 32, 32, 0.2)


class Block:
    """An embedding, attention and a mixture of experts, on buffers of its own."""

    def __init__(self, kernels):
        def weight(seed, outputs=WIDTH):
            return cases.weight(replace(WEIGHTS["int8"], outputs=outputs, inputs=WIDTH), seed)

        self.kernels = kernels
        self.table, self.qkv = kernels.pack([weight(0)]), kernels.pack([weight(1, 128)])
        self.router = kernels.pack([weight(2, 4)])
        self.experts = kernels.pack_experts(ExpertWeights(*[weight(e)] * 3) for e in range(4))
        self.cache = kernels.allocate_kv(SHAPE, 8)
        tokens = torch.zeros(3, LIMIT).int()
        tables = torch.zeros(2, 4).int()
        self.batch = Batch(live(0, LIMIT), live(0, 2), *tokens, ints([0, 0, 0]), tables)
        self.out = torch.zeros(LIMIT, WIDTH)

    def set_step(self, chunks):
        batch, row = self.batch, 0
        for index, (slot, first, end) in enumerate(chunks):
            own = slice(row, row := row + end - first)
            batch.positions[own], batch.token_slots[own] = torch.arange(first, end), slot
            batch.token_ids[own] = cases.integers(WIDTH, end - first, seed=end)
            batch.sequence_starts[index + 1] = row
            batch.block_tables[slot] = ints([7, 5, 3, 1]) - slot
        batch.tokens.count[0], batch.sequences.count[0] = row, len(chunks)

    def forward(self):
        """Only the capture keeps these buffers alive."""
        kernels, batch, rows = self.kernels, self.batch, self.batch.tokens
        x, attended, scores = (torch.zeros(LIMIT, width) for width in (WIDTH, WIDTH, 4))
        heads, parts = torch.zeros(LIMIT, 4, 32), torch.zeros(LIMIT, 2, WIDTH)
        ids, weights = torch.zeros(LIMIT, 2).int(), torch.zeros(LIMIT, 2)
        q, k, v = heads.split([2, 1, 1], 1)
        kernels.embed(self.table, batch.token_ids, x, rows)
        kernels.linear(x, self.qkv, heads.flatten(1), rows)
        kernels.rope_and_cache(q, k, v, floats(64, 32), self.cache, SHAPE, batch)
        kernels.attention(q, self.cache, SHAPE, batch, attended.view(q.shape))
        kernels.host_call(lambda: attended.mul_(2))
        kernels.add_rms_norm(attended, x, floats(WIDTH), 1e-5, attended, rows)
        kernels.linear(attended, self.router, scores, rows)
        kernels.route(scores, None, Routing(4, 2), ids, weights, rows)
        kernels.run_experts(attended, self.experts, ids, parts, rows)
        kernels.combine_experts(parts, weights, x, self.out, rows)


def test_a_replay_equals_eager_on_other_inputs(kernels):
    eager, captured = Block(kernels), Block(CpuKernels(2))
    replay = captured.kernels.capture(captured.forward)
    gc.collect()
    for chunks in ([(1, 0, 7)], [(0, 0, 39), (1, 7, 8)], [], [(1, 8, 30), (0, 39, 40)]):
        eager.set_step(chunks)
        captured.set_step(chunks)
        eager.forward()
        replay()
        assert eager.out[0].abs().sum() > 0
        assert same_bits(captured.out, eager.out)


def test_a_replay_can_be_captured(kernels):
    x, middle, out = floats(1, 8), torch.zeros(1, 8), torch.zeros(1, 8)
    inner = kernels.capture(lambda: kernels.copy(x, middle, live(1)))
    outer = kernels.capture(lambda: (inner(), kernels.copy(middle, out, live(1))))
    assert not middle.any()
    outer()
    assert torch.equal(out, x)


def test_kernels_run_at_once_again_after_a_capture_fails(kernels):
    with pytest.raises(ZeroDivisionError):
        kernels.capture(lambda: 1 / 0)
    out = torch.zeros(1, 8)
    kernels.copy(torch.ones(1, 8), out, live(1))
    assert out.all()
