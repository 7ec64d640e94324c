"""The checks catch each kind of wrong kernel, and name it."""

import numpy as np
import pytest
import torch

from steady_kernels import checks
from steady_kernels.cpu import CpuKernels
from steady_kernels.reference.sampling import philox
from steady_kernels.shapes import AttentionShape, Encoding, ModelShapes, Routing, WeightShape

WEIGHT = WeightShape(64, 64, Encoding.INT4, 32)
SHAPES = ModelShapes(
    hidden=64,
    vocab=283,
    linears=frozenset([WEIGHT]),
    gated=frozenset([WEIGHT]),
    attention=frozenset([AttentionShape(4, 2, 32, 32, 32, 0.2)]),
    embedding=WEIGHT,
    head_linears=frozenset([(2, 32, 32)]),
    experts=frozenset([(WEIGHT, WEIGHT)]),
    routing=Routing(8, 2),
)
# Each kernel, and the argument that it writes.
OUTPUTS = {
    "embed": 2,
    "linear": 2,
    "gated_linear": 2,
    "head_linear": 2,
    "rms_norm": 3,
    "add_rms_norm": 4,
    "copy": 1,
    "rope_and_cache": 0,
    "attention": 4,
    "route": 4,
    "run_experts": 3,
    "combine_experts": 3,
}


def spoiled(name, spoil):
    kernels = CpuKernels(1)
    original = getattr(kernels, name)

    def kernel(*arguments):
        original(*arguments)
        spoil(*arguments)

    setattr(kernels, name, kernel)
    return kernels


def test_sound_kernels_pass():
    assert checks.check_kernels(CpuKernels(1), SHAPES) is None


@pytest.mark.parametrize("spoiled_encoding", [Encoding.INT4, Encoding.INT8])
def test_a_wrong_quantizer_is_named(spoiled_encoding):
    class Spoiled(CpuKernels):
        def quantize(self, values, encoding, group):
            weight = super().quantize(values, encoding, group)
            weight.codes[:, 1] ^= (encoding is spoiled_encoding) << encoding.bits - 1
            return weight

    with pytest.raises(checks.KernelFault, match=f"quantize {spoiled_encoding.value}"):
        checks.check_kernels(Spoiled(1), SHAPES)


@pytest.mark.parametrize("name", OUTPUTS)
def test_one_wrong_lane_is_named(name):
    def spoil(*arguments):
        arguments[OUTPUTS[name]][:1, ..., 1] += 3

    with pytest.raises(checks.KernelFault, match=f"kernel {name} .*differs from the reference"):
        checks.check_kernels(spoiled(name, spoil), SHAPES)


def test_one_wrong_output_of_a_narrow_matrix_is_caught():
    kernels = spoiled("linear", lambda x, weight, out, rows: out[:1, 1].add_(0.5))
    with pytest.raises(checks.KernelFault, match="differs from the reference"):
        checks.check_linear(kernels, WeightShape(8, 128, Encoding.INT4, 32))


def test_a_wrong_token_is_named():
    def spoil(logits, tables, draws, out):
        out.token_ids[0] = 0

    with pytest.raises(checks.KernelFault, match="kernel sample"):
        checks.check_kernels(spoiled("sample", spoil), SHAPES)


def test_a_last_bit_that_depends_on_the_batch_is_caught():
    def spoil(x, weight, out, rows):
        if rows.count == 1:
            out[0, :1].view(torch.int32).bitwise_xor_(1)

    with pytest.raises(checks.KernelFault, match="alone than in a batch"):
        checks.check_linear(spoiled("linear", spoil), WEIGHT)


def test_a_nan_turned_finite_is_caught():
    with pytest.raises(checks.KernelFault, match="hides a NaN"):
        checks.check_linear(spoiled("linear", lambda x, w, out, rows: out.nan_to_num_()), WEIGHT)


def test_a_write_past_the_live_rows_is_caught():
    with pytest.raises(checks.KernelFault, match="past the live rows"):
        checks.check_linear(spoiled("linear", lambda x, w, out, rows: out[-1].zero_()), WEIGHT)


def test_the_reference_noise_is_philox():
    words = philox([np.zeros(1, dtype=int)] * 4, (0, 0))[0]
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
