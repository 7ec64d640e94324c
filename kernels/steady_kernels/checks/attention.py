from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from steady_kernels.buffers import Batch
from steady_kernels.checks.harness import (
    ROUNDING,
    SPARE_ROWS,
    activations,
    collect,
    live_rows,
    output,
    require_close,
    require_same_bits,
    seeded,
    upload,
)
from steady_kernels.interface import Kernels
from steady_kernels.reference import ReferenceKernels
from steady_kernels.shapes import AttentionShape

Chunk = tuple[int, int, int]  # slot, first position, end


class _Sequences:
    """A few sequences' inputs, and a cache with scattered blocks that starts full of NaN."""

    def __init__(
        self, kernels: Kernels, shape: AttentionShape, lengths: Sequence[int], scatter_seed: int
    ) -> None:
        self.kernels, self.shape = kernels, shape
        slots, longest = len(lengths), max(lengths)
        self.q = activations(slots, longest, shape.heads, shape.key_dim)
        self.k = activations(slots, longest, shape.kv_heads, shape.key_dim, seed=1)
        self.v = activations(slots, longest, shape.kv_heads, shape.value_dim, seed=2)
        turns = activations(longest, shape.rope_dim // 2, seed=3)
        self.angles = torch.cat([turns.cos(), turns.sin()], -1).to(kernels.device)
        blocks = slots * -(-longest // kernels.block_size)
        scattered = torch.randperm(blocks, generator=seeded(scatter_seed), dtype=torch.int32)
        self.block_tables = scattered.view(slots, -1).to(kernels.device)
        self.cache = kernels.allocate_kv(shape, blocks)
        for tensor in self.cache.tensors:
            tensor.view(torch.uint8).fill_(0xFF)
        self.turned = torch.zeros_like(self.q)
        self.attended = torch.zeros(slots, longest, shape.heads, shape.value_dim)

    def run(self, chunks: Sequence[Chunk]) -> None:
        kernels, shape = self.kernels, self.shape
        slots = torch.cat([torch.full((end - first,), slot) for slot, first, end in chunks])
        positions = torch.cat([torch.arange(first, end) for _, first, end in chunks])
        starts = torch.tensor([0, *accumulate(end - first for _, first, end in chunks)])
        count = len(slots)

        def ints(values: Tensor) -> Tensor:
            return upload(kernels, values, torch.int32)

        batch = Batch(
            tokens=live_rows(kernels, count, count + SPARE_ROWS),
            sequences=live_rows(kernels, len(chunks), len(chunks) + SPARE_ROWS),
            token_ids=ints(torch.zeros_like(slots)),
            positions=ints(positions),
            token_slots=ints(slots),
            sequence_starts=ints(starts),
            block_tables=self.block_tables,
        )
        q, k, v = (
            upload(kernels, x[slots, positions], kernels.activation_dtype)
            for x in (self.q, self.k, self.v)
        )
        out = output(kernels, batch.tokens, shape.heads, shape.value_dim)
        values = None if shape.latent else v
        kernels.rope_and_cache(q, k, values, self.angles, self.cache, shape, batch)
        kernels.attention(q, self.cache, shape, batch, out)
        turned, attended = collect(f"attention {shape}", [q, out], count)
        self.turned[slots, positions] = turned.float()
        self.attended[slots, positions] = attended.float()


def check_attention(
    kernels: Kernels, shape: AttentionShape, lengths: tuple[int, int] = (70, 19)
) -> None:
    """Two sequences, of at least 3 tokens each: whole, then in chunks and a token at a time."""
    long, short = lengths
    expected = _Sequences(ReferenceKernels(), shape, lengths, 0)
    whole = _Sequences(kernels, shape, lengths, 1)
    for sequences in (expected, whole):
        sequences.run([(0, 0, long), (1, 0, short)])
    for name, got, wanted in (
        ("rope_and_cache", whole.turned, expected.turned),
        ("attention", whole.attended, expected.attended),
    ):
        require_close(f"{name} {shape}", got.flatten(0, 1), wanted.flatten(0, 1), 2 * ROUNDING)

    chunked = _Sequences(kernels, shape, lengths, 2)
    chunked.run([(1, 0, short - 2), (0, 0, long // 3)])
    chunked.run([(1, short - 2, short - 1), (0, long // 3, long - 1)])
    chunked.run([(0, long - 1, long), (1, short - 1, short)])
    when = "in chunks and decode than in one prefill"
    require_same_bits(f"rope_and_cache {shape}", chunked.turned, whole.turned, when)
    require_same_bits(f"attention {shape}", chunked.attended, whole.attended, when)
