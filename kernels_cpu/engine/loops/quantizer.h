// Float rows into a quantized panel, a lane to a row.
//
// Each span tries many grids, refits each by weighted least squares and keeps the best. Where a span's
// scale is itself a small integer, the integers on either side are then tried on the true error.
#pragma once

#include "vectors.h"

namespace edge {
namespace {

EDGE_INLINE Floats nearest(Floats a, float low, float high) { return to_floats(round_to_ints(clamp(a, low, high))); }

EDGE_INLINE Floats inverse_or_zero(Floats a) {
    return if_less(absolute(a), splat(1e-30f), splat(0), divide(splat(1), a));
}

// The values scale * level + offset.
struct Grid {
    Floats scale, offset;
};

template <Type Kind>
class Span {
   public:
    static constexpr Format kFormat = format_of(Kind);
    static constexpr bool kAffine = kFormat.scales == Scales::kSixBits;
    static constexpr int kLevels = 1 << (kFormat.low_bits + kFormat.high_bits);
    static constexpr float kLow = kAffine ? 0 : -kLevels / 2, kHigh = kLow + kLevels - 1;

    void read(const float* rows, size_t stride) {
        Floats magnitude = splat(0);
        for (int i = 0; i < kFormat.span; ++i) {
            float column[kLanes];
            for (int lane = 0; lane < kLanes; ++lane) column[lane] = rows[lane * stride + i];
            values_[i] = load(column);
            magnitude = add(magnitude, absolute(values_[i]));
        }
        // Large weights matter more than their share of the squared error.
        const Floats mean = multiply(magnitude, splat(1.0f / kFormat.span));
        for (int i = 0; i < kFormat.span; ++i)
            weights_[i] = multiply_add(absolute(values_[i]), inverse_or_zero(mean), splat(1));
    }

    EDGE_INLINE Floats level(int i, Floats inverse, Floats shift) const {
        return nearest(multiply_add(values_[i], inverse, shift), kLow, kHigh);
    }

    Floats error(const Grid& grid) const {
        const Floats inverse = inverse_or_zero(grid.scale), shift = negate(multiply(grid.offset, inverse));
        Floats sum = splat(0);
        for (int i = 0; i < kFormat.span; ++i) {
            const Floats miss = subtract(multiply_add(level(i, inverse, shift), grid.scale, grid.offset), values_[i]);
            sum = multiply_add(multiply(miss, miss), weights_[i], sum);
        }
        return sum;
    }

    Grid search() const {
        Floats low = splat(0), high = splat(0), total = splat(0), total_x = splat(0);
        for (int i = 0; i < kFormat.span; ++i) {
            low = minimum(low, values_[i]);
            high = maximum(high, values_[i]);
            total = add(total, weights_[i]);
            total_x = multiply_add(weights_[i], values_[i], total_x);
        }
        // A centred grid has one more level below zero, which goes to the value farthest from it.
        const Floats reach = kAffine ? subtract(high, low) : if_less(negate(low), high, negate(high), negate(low));
        const float steps = kAffine ? kHigh : -kLow;
        if constexpr (Kind == Type::Q8_0) return {divide(reach, splat(kHigh)), splat(0)};

        Grid best = {divide(reach, splat(steps)), kAffine ? low : splat(0)};
        Floats best_gain = splat(0);
        constexpr int kTrials = kAffine ? 7 : 13, kShifts = kAffine ? 3 : 1;
        for (int trial = 0; trial < kTrials; ++trial) {
            const float extra = (float(trial) / (kTrials - 1) - 0.55f) * (kAffine ? 1.8f : steps / 6);
            const Floats inverse = multiply(splat(steps + extra), inverse_or_zero(reach));
            for (int slide = 0; slide < kShifts; ++slide) {
                const Floats shift =
                    kAffine ? subtract(splat(float(slide - 1) * 0.25f - extra / 2), multiply(low, inverse)) : splat(0);
                Floats gain;
                const Grid grid = refit(inverse, shift, total, total_x, gain);
                best = {if_less(best_gain, gain, grid.scale, best.scale),
                        if_less(best_gain, gain, grid.offset, best.offset)};
                best_gain = maximum(best_gain, gain);
            }
        }
        return best;
    }

   private:
    // The best grid for the levels that a trial gives. `gain` is what it takes off the weighted squares.
    EDGE_INLINE Grid refit(Floats inverse, Floats shift, Floats total, Floats total_x, Floats& gain) const {
        Floats total_l = splat(0), total_ll = splat(0), total_lx = splat(0);
        for (int i = 0; i < kFormat.span; ++i) {
            const Floats l = level(i, inverse, shift), weighted = multiply(l, weights_[i]);
            total_l = add(total_l, weighted);
            total_ll = multiply_add(weighted, l, total_ll);
            total_lx = multiply_add(weighted, values_[i], total_lx);
        }
        Floats offset = splat(0);
        if constexpr (kAffine) {
            const Floats determinant = subtract(multiply(total, total_ll), multiply(total_l, total_l));
            const Floats numerator = subtract(multiply(total_ll, total_x), multiply(total_l, total_lx));
            // Equal levels leave the fit undecided, and take the mean. The format has no positive offsets.
            offset = minimum(if_less(splat(0.25f), determinant, divide(numerator, determinant), divide(total_x, total)),
                             splat(0));
        }
        const Floats scale = multiply(subtract(total_lx, multiply(offset, total_l)), inverse_or_zero(total_ll));
        gain = multiply_add(scale, total_lx, multiply(offset, total_x));
        return {scale, offset};
    }

    Floats values_[kFormat.span], weights_[kFormat.span];
};

// Stores a superblock's scale, and returns it as stored.
EDGE_INLINE Floats store_half(Half* to, Floats value) {
    store(to, clamp(value, -65504, 65504));
    return load(to);
}

// Puts a bit field of each lane into a line that started as zeros.
EDGE_INLINE void put_bits(uint8_t* line, Ints value, int from, int bits, int to) {
    store_ints(
        line, bit_xor(load_ints(line), shift_left(bit_and(shift_right(value, from), splat_ints((1 << bits) - 1)), to)));
}

template <Type Kind>
void put_codes(const Span<Kind>& span, const Grid& grid, int first_column, uint8_t* blocks) {
    constexpr Format kFormat = format_of(Kind);
    constexpr int kLow = kFormat.low_bits, kHigh = kFormat.high_bits;
    const Floats inverse = inverse_or_zero(grid.scale), shift = negate(multiply(grid.offset, inverse));
    for (int i = 0; i < kFormat.span; ++i) {
        const int column = first_column + i, group = column % kBlockValues / 4, byte = column % 4 * 8;
        uint8_t* lines = blocks + column / kBlockValues * kFormat.block_bytes;
        const Ints code = round_to_ints(add(span.level(i, inverse, shift), splat(kFormat.zero)));
        put_bits(lines + group / (8 / kLow) * kLineBytes, code, 0, kLow, byte + group % (8 / kLow) * kLow);
        if constexpr (kHigh > 0) {
            put_bits(lines + (kLow + group / (8 / kHigh)) * kLineBytes, code, kLow, kHigh,
                     byte + group % (8 / kHigh) * kHigh);
        }
    }
}

// Rounds a span's grid to whole multiples of `unit`, and returns the multiples.
template <Type Kind>
Grid round_grid(const Span<Kind>& span, const Grid& ideal, const Grid& unit) {
    constexpr bool kAffine = Span<Kind>::kAffine;
    const Floats scale = multiply(ideal.scale, inverse_or_zero(unit.scale));
    Grid best = {splat(0), splat(0)};
    Floats least = splat(INFINITY);
    for (int nudge = -1; nudge <= 1; ++nudge) {
        const Floats steps = nearest(add(scale, splat(float(nudge))), kAffine ? 0 : -128, kAffine ? 63 : 127);
        // The offset follows the scale, so that the middle of the grid stays where it was.
        const Floats drift = multiply(subtract(ideal.scale, multiply(steps, unit.scale)), splat(Span<Kind>::kHigh / 2));
        const Floats offset = multiply(add(ideal.offset, drift), inverse_or_zero(unit.offset));
        for (int side = 0; side < (kAffine ? 2 : 1); ++side) {
            const Floats shifts = kAffine ? nearest(add(offset, splat(float(side) - 0.5f)), 0, 63) : splat(0);
            const Floats error = span.error({multiply(steps, unit.scale), multiply(shifts, unit.offset)});
            best = {if_less(error, least, steps, best.scale), if_less(error, least, shifts, best.offset)};
            least = minimum(least, error);
        }
    }
    return best;
}

// One superblock, for the rows from `lane` on.
template <Type Kind>
void quantize_superblock(const float* rows, size_t stride, uint8_t* superblock, int lane) {
    constexpr Format kFormat = format_of(Kind);
    constexpr int kSpans = kFormat.values / kFormat.span;
    constexpr bool kAffine = Span<Kind>::kAffine;
    Half* halves = reinterpret_cast<Half*>(superblock) + lane;
    uint8_t* words = superblock + kFormat.halves * kPanelRows * sizeof(Half) + 4 * lane;
    uint8_t* blocks = superblock + kFormat.header_bytes + 4 * lane;

    Span<Kind> spans[kSpans];
    Grid ideal[kSpans], extreme = {splat(0), splat(0)};
    for (int s = 0; s < kSpans; ++s) {
        spans[s].read(rows + s * kFormat.span, stride);
        ideal[s] = spans[s].search();
        extreme = {maximum(extreme.scale, absolute(ideal[s].scale)), minimum(extreme.offset, ideal[s].offset)};
    }
    if constexpr (kSpans == 1) return put_codes(spans[0], {store_half(halves, ideal[0].scale), splat(0)}, 0, blocks);

    Grid unit = {store_half(halves, divide(extreme.scale, splat(kAffine ? 63 : 127))), splat(0)};
    if constexpr (kAffine) unit.offset = negate(store_half(halves + kPanelRows, divide(extreme.offset, splat(-63))));
    for (int s = 0; s < kSpans; ++s) {
        const Grid whole = round_grid(spans[s], ideal[s], unit);
        put_codes(spans[s], {multiply(whole.scale, unit.scale), multiply(whole.offset, unit.offset)}, s * kFormat.span,
                  blocks);
        const Ints fields[2] = {round_to_ints(whole.scale), round_to_ints(whole.offset)};
        const int byte = s % 4 * 8;
        if constexpr (!kAffine) put_bits(words + s / 4 * kLineBytes, fields[0], 0, 8, byte);
        for (int i = 0; kAffine && i < 2; ++i) {
            if (s < 4) {
                put_bits(words + i * kLineBytes, fields[i], 0, 6, byte);
            } else {
                put_bits(words + 2 * kLineBytes, fields[i], 0, 4, byte + 4 * i);
                put_bits(words + i * kLineBytes, fields[i], 4, 2, byte + 6);
            }
        }
    }
}

void quantize_panel(Type type, const float* rows, int columns, uint8_t* panel) {
    with_type(type, [&](auto kind) {
        constexpr Type kKind = decltype(kind)::value;
        if constexpr (can_quantize_to(kKind)) {
            memset(panel, 0, panel_bytes(kKind, columns));
            for (int column = 0; column < columns; column += format_of(kKind).values) {
                for (int lane = 0; lane < kPanelRows; lane += kLanes) {
                    quantize_superblock<kKind>(rows + size_t(lane) * columns + column, columns,
                                               panel + panel_bytes(kKind, column), lane);
                }
            }
        }
    });
}

}  // namespace
}  // namespace edge
