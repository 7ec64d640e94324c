// Makes int4 and int8 weights, a group of kStepInputs at a time. It gives the bits of the worker's
// checkpoints/quantize.py, which explains the method; for int8, on values that are rotated first.
#pragma once

#include "rowwise.h"

namespace steady {
namespace {

INLINE float short_scale(float scale) {
    constexpr float smallest = 0x1p-100f;
    if (__builtin_fabsf(scale) < smallest) return smallest;
    const uint32_t word = read<uint32_t>(&scale);
    const uint32_t rounded = (word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000;
    return read<float>(&rounded);
}

INLINE Floats round_within(Floats x, float lowest, float highest) {
    return (min(max(x, splat(lowest)), splat(highest)) + splat(kRounder)) - splat(kRounder);
}

// Codes from `lowest` to `middle` - 1, stored with `middle` added.
INLINE void store_codes(const float* x, float scale, float lowest, int middle, uint8_t* codes) {
    UNROLL for (int i = 0; i < kStepInputs; i += kLanes) {
        const Floats rounded = round_within(load(x + i) / splat(scale), lowest, middle - 1);
        store_narrow(reinterpret_cast<int8_t*>(codes + i), round_product(rounded, splat(1.0f)));
    }
    for (int i = 0; i < kStepInputs; ++i) codes[i] += middle;
}

void round_int8(const float* x, int groups, uint8_t* codes, float* scales) {
    for (int group = 0; group < groups; ++group, x += kStepInputs, codes += kStepInputs) {
        float turned[kStepInputs];
        UNROLL for (int i = 0; i < kStepInputs; i += kLanes) store(turned + i, load(x + i) * splat(1.0f / kStepInputs));
        rotate(turned, kStepInputs, turned);
        const Words sizes = max(magnitude(load(turned)), magnitude(load(turned + kLanes)));
        scales[group] = short_scale(max_of(from_bits(sizes)) / 127);
        store_codes(turned, scales[group], -127, 128, codes);
    }
}

void round_int4(const float* x, int groups, uint8_t* codes, float* scales) {
    constexpr float peak_codes[] = {8.4f, 8.0f, 7.6f};
    for (int group = 0; group < groups; ++group, x += kStepInputs, codes += kStepInputs) {
        const Floats first = load(x), second = load(x + kLanes);
        const float high = max_of(max(first, second)), depth = max_of(splat(0.0f) - min(first, second));
        const float unit = short_scale(high > depth ? -high : depth);
        const Floats a = first / splat(unit), b = second / splat(unit);
        float best_fit = 0, best_step = 1;
        UNROLL for (const float peak : peak_codes) {
            const Floats codes_a = round_within(a * splat(peak), -8, 7), codes_b = round_within(b * splat(peak), -8, 7);
            const Floats weighted_a = codes_a * (a * a), weighted_b = codes_b * (b * b);
            const float overlap = sum_of(weighted_a * a + weighted_b * b);
            const float step = overlap / sum_of(codes_a * weighted_a + codes_b * weighted_b);
            if (overlap * step > best_fit) best_fit = overlap * step, best_step = step;
        }
        scales[group] = short_scale(unit * best_step);
        store_codes(x, scales[group], -8, 8, codes);
    }
}

}  // namespace
}  // namespace steady
