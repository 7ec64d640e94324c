"""Each of a layer's matmuls, beside torch's kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.models import device_weight, weight_shape
from benchmarks.gpu.timing import Bench, Call, microseconds, print_header, print_row
from steady_kernels.checks.harness import live_rows, output

FORMATS = ("bf16", "int4", "int8", "w8a8", "fp8", "fp8-block")
GROUP = 128


def layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "qkv": (hidden + 2 * keys, hidden),
        "o": (hidden, hidden),
        "gate, up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


def run(bench: Bench, config: dict[str, Any], row_counts: Sequence[int]) -> float:
    """Returns int4's least gain over torch's bf16, for a layer's matmuls, up to 16 rows."""
    peers = {"torch bf16": _torch_bf16, "torch int4": _torch_int4, "torch fp8": _torch_fp8}
    title = "Matmul, in microseconds. Our w8a8 and fp8 quantize their inputs; torch's fp8 does not."
    print_header(title, "matrix", "rows", *peers, *FORMATS, "int4 gain", "int4 memory")
    layer = {rows: torch.zeros(2) for rows in row_counts if rows <= 16}
    for name, size in layer_shapes(config).items():
        packed = {format: _pack_copies(bench, format, size) for format in FORMATS}
        for rows in row_counts:
            x = torch.randn(rows, size[1], dtype=torch.bfloat16, device=bench.kernels.device)
            theirs = [bench.torch_seconds(n, partial(f, bench, x, size)) for n, f in peers.items()]
            ours = {f: bench.seconds(_ours(bench, x, packed[f], size[0])) for f in FORMATS}
            bf16, int4 = theirs[0] or float("nan"), ours["int4"]
            share = bench.bandwidth_share(sum(t.nbytes for t in packed["int4"][0].tensors), int4)
            times = map(microseconds, [*theirs, *ours.values()])
            print_row(name, rows, *times, f"{bf16 / int4:.2f}x", share)
            if rows in layer:
                layer[rows] += torch.tensor([bf16, int4])
    return min(float(bf16 / int4) for bf16, int4 in layer.values())


def _pack_copies(bench: Bench, format: str, size: tuple[int, int]) -> list[Any]:
    shape, kernels = weight_shape(format, *size), bench.kernels
    weight = device_weight(shape, kernels.device)
    copies = bench.copies(size[0] * size[1] * shape.encoding.bits // 8)
    return [kernels.pack([weight]) for _ in copies]


def _ours(bench: Bench, x: Tensor, copies: list[Any], outputs: int) -> list[Call]:
    rows = live_rows(bench.kernels, len(x))
    out = output(bench.kernels, rows, outputs)
    return [partial(bench.kernels.linear, x, weight, out, rows) for weight in copies]


def _copies(bench: Bench, weight: Tensor) -> list[Tensor]:
    return [weight.clone() for _ in bench.copies(weight.nbytes)]


def _torch_bf16(bench: Bench, x: Tensor, size: tuple[int, int]) -> list[Call]:
    weights = _copies(bench, x.new_empty(size).normal_())
    return [partial(torch.mm, x, weight.T) for weight in weights]


def _torch_int4(bench: Bench, x: Tensor, size: tuple[int, int]) -> list[Call]:
    outputs, inputs = size
    scales_and_zeros = x.new_ones(inputs // GROUP, outputs, 2)
    if bench.on_gpu:
        codes = x.new_empty(outputs, inputs // 2, dtype=torch.uint8).random_()
        packed, multiply = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    else:
        codes = x.new_empty(size, dtype=torch.int32).random_(16)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    return [partial(multiply, x, copy, GROUP, scales_and_zeros) for copy in _copies(bench, packed)]


def _torch_fp8(bench: Bench, x: Tensor, size: tuple[int, int]) -> list[Call]:
    weights = _copies(bench, x.new_empty(size).normal_().to(torch.float8_e4m3fn))
    codes, one = x.to(torch.float8_e4m3fn), x.new_ones((), dtype=torch.float32)
    return [partial(torch._scaled_mm, codes, w.T, one, one, out_dtype=x.dtype) for w in weights]
