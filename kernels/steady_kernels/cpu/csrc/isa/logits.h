// The sampler's passes over a row of logits.
#pragma once

#include "../isa.h"
#include "functions.h"

namespace steady {
namespace {

bool chunk_maxima(const float* logits, int chunks, float* maxima) {
    Words usable = splat_word(~0u);
    for (int chunk = 0; chunk < chunks; ++chunk) {
        Floats largest = splat(-kInfinity);
        UNROLL for (int i = 0; i < kChunk; i += kLanes) {
            const Floats some = load(logits + chunk * kChunk + i);
            usable = usable & (splat(kInfinity) > some);
            largest = max(some, largest);
        }
        maxima[chunk] = max_of(largest);
    }
    return int32_t(sum_of(usable)) == -kLanes;
}

uint32_t hash(const float* logits, int count) {
    uint32_t sum = 0;
    for (int id = 0; id < count; ++id) {
        uint32_t word = read<uint32_t>(logits + id) + uint32_t(id) * 0x9E3779B9;
        word = (word ^ (word >> 16)) * 0x85EBCA6B;
        word = (word ^ (word >> 13)) * 0xC2B2AE35;
        sum += word ^ (word >> 16);
    }
    return sum;
}

double mass(const float* logits, const float* maxima, int chunks, float largest, float scale, Rank bound) {
    constexpr int run = 16;  // chunks summed in float32 before a small term could be lost
    const Floats floor = splat(bound.logit);
    double total = 0;
    for (int first = 0; first < chunks; first += run) {
        Floats sum = splat(0.0f);
        for (int chunk = first; chunk < lesser(first + run, chunks); ++chunk) {
            if (maxima[chunk] < bound.logit) continue;
            for (int id = chunk * kChunk; id < (chunk + 1) * kChunk; id += kLanes) {
                const Floats some = load(logits + id);
                const Words before = (some > floor) | ((some == floor) & (splat_word(bound.id) > count_from(id)));
                sum = sum + select(before, exp((some - splat(largest)) * splat(scale)), splat(0.0f));
            }
        }
        total += sum_of(sum);
    }
    return total;
}

uint32_t philox(int chunk, uint32_t position, uint32_t choice, const uint32_t* seed, uint32_t* words) {
    const uint32_t low = seed[0], high = seed[1];
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
        uint32_t a = chunk * kLanes + lane, b = position, c = choice, d = 0;
        UNROLL for (uint32_t round = 0; round < 10; ++round) {
            const uint64_t first = uint64_t(a) * 0xD2511F53, second = uint64_t(c) * 0xCD9E8D57;
            a = uint32_t(second >> 32) ^ b ^ (low + round * 0x9E3779B9);
            b = uint32_t(second);
            c = uint32_t(first >> 32) ^ d ^ (high + round * 0xBB67AE85);
            d = uint32_t(first);
        }
        const uint32_t four[] = {a, b, c, d};
        UNROLL for (int i = 0; i < 4; ++i) {
            words[i * kLanes + lane] = four[i];
            largest = four[i] > largest ? four[i] : largest;
        }
    }
    return largest;
}

}  // namespace
}  // namespace steady
