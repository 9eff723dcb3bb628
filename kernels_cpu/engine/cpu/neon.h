// 64-bit Arm with the dot product extension, and with EDGE_I8MM the 8-bit matrix multiply.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace edge {
namespace {

using Ints = int32x4_t;
using Floats = float32x4_t;

constexpr int kLanes = 4;
constexpr int kTileVectors = 4;
constexpr int kTileTokens = 4;
constexpr int kDirectTokens = 4;
constexpr int kFloatAccumulators = 24;
constexpr bool kMultipliesSigned = true;

EDGE_INLINE void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] size_t ahead) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) + ahead));
#endif
}

EDGE_INLINE int8x16_t as_bytes(Ints a) { return vreinterpretq_s8_s32(a); }
EDGE_INLINE Ints load_ints(const void* from) {
    return vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t*>(from)));
}
EDGE_INLINE void store_ints(void* to, Ints a) { vst1q_s8(static_cast<int8_t*>(to), as_bytes(a)); }
EDGE_INLINE Ints splat_ints(int32_t a) { return vdupq_n_s32(a); }
EDGE_INLINE Ints bit_and(Ints a, Ints b) { return vandq_s32(a, b); }
EDGE_INLINE Ints bit_xor(Ints a, Ints b) { return veorq_s32(a, b); }
EDGE_INLINE Ints shift_left(Ints a, int bits) { return vshlq_s32(a, vdupq_n_s32(bits)); }
EDGE_INLINE Ints shift_right(Ints a, int bits) {
    return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits)));
}
EDGE_INLINE Ints shift_right_signed(Ints a, int bits) { return vshlq_s32(a, vdupq_n_s32(-bits)); }
EDGE_INLINE Ints look_up(const int8_t* table, Ints bytes) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(bytes)));
}

EDGE_INLINE Floats to_floats(Ints a) { return vcvtq_f32_s32(a); }
EDGE_INLINE Floats as_floats(Ints a) { return vreinterpretq_f32_s32(a); }
EDGE_INLINE Ints round_to_ints(Floats a) { return vcvtnq_s32_f32(a); }
EDGE_INLINE uint16x4_t load_8_bytes(const void* from) {
    return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from)));
}
EDGE_INLINE Floats load(const float* from) { return vld1q_f32(from); }
EDGE_INLINE Floats load(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(load_8_bytes(from))); }
EDGE_INLINE Floats load(const BFloat* from) { return vreinterpretq_f32_u32(vshll_n_u16(load_8_bytes(from), 16)); }
EDGE_INLINE Floats load(const int8_t* from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word))))));
}
EDGE_INLINE void store(float* to, Floats a) { vst1q_f32(to, a); }
EDGE_INLINE void store(Half* to, Floats a) {
    vst1_u8(reinterpret_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(a)));
}
EDGE_INLINE void store(int8_t* to, Ints a) {
    const int16x4_t shorts = vqmovn_s32(a);
    const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(to, &word, sizeof word);
}

EDGE_INLINE Floats splat(float a) { return vdupq_n_f32(a); }
EDGE_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
EDGE_INLINE Floats subtract(Floats a, Floats b) { return vsubq_f32(a, b); }
EDGE_INLINE Floats multiply(Floats a, Floats b) { return vmulq_f32(a, b); }
EDGE_INLINE Floats divide(Floats a, Floats b) { return vdivq_f32(a, b); }
EDGE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
EDGE_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
EDGE_INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
EDGE_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}
EDGE_INLINE Floats swap_neighbours(Floats a) { return vrev64q_f32(a); }
EDGE_INLINE float lane_sum(Floats a) { return vaddvq_f32(a); }
EDGE_INLINE float lane_maximum(Floats a) { return vmaxvq_f32(a); }

// One load holds four groups of a token's activations, and the dot product picks one by its lane.
template <int Groups, int T, int V, class Source>
EDGE_INLINE void dot_by_lanes(Ints (&sums)[T][V], const Source& source, const ActivationBlock* blocks,
                              int first_group) {
    EDGE_UNROLL for (int step = 0; step < Groups; step += 4) {
        const int group = first_group + step;
        EDGE_UNROLL for (int v = 0; v < V; ++v) {
            int8x16_t codes[4];
            EDGE_UNROLL for (int i = 0; i < 4; ++i) codes[i] = as_bytes(source(group + i, v));
            EDGE_UNROLL for (int t = 0; t < T; ++t) {
                const int8x16_t activations = vld1q_s8(blocks[t].codes + 4 * group);
                Ints sum = vdotq_laneq_s32(step ? sums[t][v] : splat_ints(0), codes[0], activations, 0);
                sum = vdotq_laneq_s32(sum, codes[1], activations, 1);
                sum = vdotq_laneq_s32(sum, codes[2], activations, 2);
                sums[t][v] = vdotq_laneq_s32(sum, codes[3], activations, 3);
            }
        }
    }
}

#ifdef EDGE_I8MM
// The matrix multiply takes 2 tokens by 2 rows by 8 columns, so two groups are zipped into pairs of rows.
template <int Groups, int T, int V, class Source>
EDGE_INLINE void dot_by_pairs(Ints (&sums)[T][V], const Source& source, const ActivationBlock* blocks,
                              int first_group) {
    // Until the end, sums[t][v] holds tokens t and t + 1 for the first two rows, and sums[t + 1][v] for the rest.
    EDGE_UNROLL for (int step = 0; step < Groups; step += 2) {
        const int group = first_group + step;
        EDGE_UNROLL for (int v = 0; v < V; ++v) {
            const Ints first = source(group, v), second = source(group + 1, v);
            const int8x16_t rows[2] = {as_bytes(vzip1q_s32(first, second)), as_bytes(vzip2q_s32(first, second))};
            EDGE_UNROLL for (int t = 0; t < T; ++t) {
                const ActivationBlock* pair = blocks + t / 2 * 2;
                const int8x16_t tokens =
                    vcombine_s8(vld1_s8(pair[0].codes + 4 * group), vld1_s8(pair[1].codes + 4 * group));
                sums[t][v] = vmmlaq_s32(step ? sums[t][v] : splat_ints(0), tokens, rows[t % 2]);
            }
        }
    }
    EDGE_UNROLL for (int t = 0; t < T; t += 2) {
        EDGE_UNROLL for (int v = 0; v < V; ++v) {
            const Ints first = sums[t][v], second = sums[t + 1][v];
            sums[t][v] = vcombine_s32(vget_low_s32(first), vget_low_s32(second));
            sums[t + 1][v] = vcombine_s32(vget_high_s32(first), vget_high_s32(second));
        }
    }
}
#endif

template <int Largest, int Groups, int T, int V, class Source>
EDGE_INLINE void dot(Ints (&sums)[T][V], const Source& source, const ActivationBlock* blocks, int first_group) {
#ifdef EDGE_I8MM
    if constexpr (T % 2 == 0) {
        dot_by_pairs<Groups>(sums, source, blocks, first_group);
        return;
    }
#endif
    dot_by_lanes<Groups>(sums, source, blocks, first_group);
}

}  // namespace
}  // namespace edge
