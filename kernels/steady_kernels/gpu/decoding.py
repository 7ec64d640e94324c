"""Reads packed weights inside a kernel. Every code, less its zero point, is exact in bfloat16."""

import triton
import triton.language as tl

from steady_kernels.gpu.portable import exact_difference, narrow


@triton.jit
def load_codes(codes: tl.tensor, places: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A step of codes for each of `places`, which count (step, output) pairs."""
    width: tl.constexpr = FORMAT.step // 8 if FORMAT.codes == "int4" else FORMAT.step
    return tl.load(codes + (places[:, None] * width + tl.arange(0, width)[None, :]))


@triton.jit
def scale_of(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.codes != "fp8":
        words = words & -256
    return words.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Unscaled bfloat16 weights, [outputs, step]. `words` hold each output's zero point."""
    if FORMAT.codes == "int4":
        weights = _decode_int4(codes, words & 0xFF)
    elif FORMAT.codes == "int8":
        # Added to the bits of 1.5 * 2 ** 23, a small integer adds itself to the value.
        shifted = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)
        zeros = ((words & 0xFF) + (0x4B400000 - 128)).to(tl.float32, bitcast=True)
        weights = narrow(shifted - zeros[:, None], tl.bfloat16)
    elif FORMAT.codes == "fp8":
        # The same fields in a float32, whose exponent's bias is larger by 120.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & -0x78100000
        weights = narrow(bits.to(tl.float32, bitcast=True) * 2.0**120, tl.bfloat16)
    else:
        weights = codes
    return weights


@triton.jit
def _decode_int4(codes: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """0x4300 is 128 in bfloat16, where the last bit is worth 1."""
    quarters = tl.arange(0, 4)[None, :, None]
    # Two constants would take two instructions. No grid here has a third axis, so this is 1.
    one = tl.num_programs(2)
    pairs = ((codes[:, None, :] >> (4 * quarters)) & (0x000F000F * one)) | (0x43004300 * one)
    shifted = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    shifted = tl.reshape(shifted, (codes.shape[0], codes.shape[1] * 8))
    offsets = (zeros + 0x4300).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return exact_difference(shifted.to(tl.bfloat16, bitcast=True), offsets[:, None])
