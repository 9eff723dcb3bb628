// Quantized weights times 8-bit activations: one tiled loop for every type and CPU.
//
// A few tokens wait for memory, so they unpack the weights in registers as these stream by. Many tokens
// wait for arithmetic, so the weights are first staged as bytes and floats. Both feed `add_span`, and so
// give the same bits.
#pragma once

#include "unpack.h"

namespace edge {
namespace {

constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kTilePanels = kTileRows / kPanelRows;
#ifndef SLAB
#define SLAB 64
#endif
#ifndef AHEAD
#define AHEAD 2048
#endif
constexpr int kSlabBlocks = SLAB;  // staged at once, so that a task's weights stay in the second-level cache
constexpr size_t kPrefetchBytes = AHEAD;

void quantize_activations(const float* values, int columns, ActivationBlock* block) {
    for (int column = 0; column < columns; column += kBlockValues, block += kTileTokens) {
        const ByteScale scale = byte_scale(values + column, kBlockValues);
        float sums[2];
        EDGE_UNROLL for (int half = 0; half < 2; ++half) {
            Floats sum = splat(0);
            EDGE_UNROLL for (int i = 16 * half; i < 16 * half + 16; i += kLanes) {
                const Ints codes = round_to_ints(multiply(load(values + column + i), splat(scale.inverse)));
                store(block->codes + i, codes);
                sum = add(sum, to_floats(codes));
            }
            sums[half] = lane_sum(sum);
            block->half_sums[half] = sums[half] * scale.scale;
        }
        block->scale = scale.scale;
        block->sum = (sums[0] + sums[1]) * scale.scale;
    }
}

struct SpanScales {
    Floats scale[kTileVectors], offset[kTileVectors];
};

// Adds the exact integer sums of one span of a block to the totals.
template <Type Kind, int T>
EDGE_INLINE void add_span(Floats (&totals)[T][kTileVectors], const Ints (&sums)[T][kTileVectors], const SpanScales& scales,
                          const ActivationBlock* blocks, int span) {
    EDGE_UNROLL for (int t = 0; t < T; ++t) {
        const Floats scale = splat(blocks[t].scale);
        const Floats sum = splat(format_of(Kind).span == kBlockValues ? blocks[t].sum : blocks[t].half_sums[span]);
        EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            Floats total = totals[t][v];
            if constexpr (Unpack<Kind>::kHasOffset) total = multiply_add(scales.offset[v], sum, total);
            totals[t][v] = multiply_add(to_floats(sums[t][v]), multiply(scales.scale[v], scale), total);
        }
    }
}

// The CPU's vector `dot`, in the shape of a matrix unit.
template <Type Kind>
struct VectorUnit {
    template <int T, class Source>
    static EDGE_INLINE void dot(Ints (&sums)[T][kTileVectors], const Source& source, const ActivationBlock* blocks, int group) {
        edge::dot<Unpack<Kind>::kLargest, format_of(Kind).span / 4>(sums, source, blocks, group);
    }
};

#ifdef EDGE_AMX
template <Type Kind>
using StagedUnit = MatrixUnit<format_of(Kind).span>;
#else
template <Type Kind>
using StagedUnit = VectorUnit<Kind>;
#endif

template <Type Kind, class Unit, int T, class Source>
EDGE_INLINE void add_block(Floats (&totals)[T][kTileVectors], const Source& source, const SpanScales* scales,
                           const ActivationBlock* blocks) {
    constexpr int kSpan = format_of(Kind).span;
    EDGE_UNROLL for (int span = 0; span < kBlockValues / kSpan; ++span) {
        Ints sums[T][kTileVectors];
        Unit::dot(sums, source, blocks, span * kSpan / 4);
        add_span<Kind>(totals, sums, scales[span], blocks, span);
    }
}

template <Type Kind>
struct PackedBlock {
    const uint8_t* lines;
    size_t panel_stride;

    EDGE_INLINE Ints operator()(int group, int v) const {
        return Unpack<Kind>::codes(lines + v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes * 4, group);
    }
};

template <Type Kind>
struct StagedBlock {
    Ints codes[kTilePanels][kBlockValues / 4][kPanelVectors];
    SpanScales scales[Unpack<Kind>::kBlockSpans];

    EDGE_INLINE const Ints* address(int group, int v) const { return &codes[v / kPanelVectors][group][v % kPanelVectors]; }
    EDGE_INLINE Ints operator()(int group, int v) const { return *address(group, v); }
};

// Calls visit(block index, codes, scales) for `count` blocks of a tile's rows, from a superblock on.
template <Type Kind, class Visit>
EDGE_INLINE void walk_blocks(const uint8_t* superblock, size_t panel_stride, int count, Visit&& visit) {
    constexpr Format kFormat = format_of(Kind);
    constexpr int kBlocks = kFormat.values / kBlockValues;
    constexpr int kShare = kFormat.superblock_bytes / kBlocks;
    for (int first = 0; first < count; first += kBlocks, superblock += kFormat.superblock_bytes) {
        SpanScales scales[Unpack<Kind>::kSpans];
        EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            Unpack<Kind>::scales(superblock + v / kPanelVectors * panel_stride, v % kPanelVectors * kLanes,
                                 [&](int span, Floats scale, Floats offset) {
                                     scales[span].scale[v] = scale;
                                     scales[span].offset[v] = offset;
                                 });
        }
        EDGE_ROLLED for (int block = 0; block < kBlocks; ++block) {
            EDGE_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
                EDGE_UNROLL for (int line = 0; line < kShare; line += 64) {
                    prefetch(superblock + panel * panel_stride + block * kShare, kPrefetchBytes + line);
                }
            }
            const PackedBlock<Kind> codes{superblock + kFormat.header_bytes + block * kFormat.block_bytes, panel_stride};
            visit(first + block, codes, scales + block * Unpack<Kind>::kBlockSpans);
        }
    }
}

template <int T>
EDGE_INLINE void start_totals(Floats (&totals)[T][kTileVectors], const float* earlier) {
    EDGE_UNROLL for (int t = 0; t < T; ++t) {
        EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            totals[t][v] = earlier ? load(earlier + t * kTaskRows + v * kLanes) : splat(0);
        }
    }
}

template <int T>
EDGE_INLINE void store_totals(const Floats (&totals)[T][kTileVectors], float* sums) {
    EDGE_UNROLL for (int t = 0; t < T; ++t) {
        EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) store(sums + t * kTaskRows + v * kLanes, totals[t][v]);
    }
}

template <Type Kind, int T>
EDGE_FLAT void direct_tile(const uint8_t* panel, size_t panel_stride, int count, const ActivationBlock* blocks, float* sums) {
    Floats totals[T][kTileVectors];
    start_totals(totals, nullptr);
    walk_blocks<Kind>(panel, panel_stride, count, [&](int block, const PackedBlock<Kind>& codes, const SpanScales* scales) {
        add_block<Kind, VectorUnit<Kind>>(totals, codes, scales, blocks + block * kTileTokens);
    });
    store_totals(totals, sums);
}

template <Type Kind>
EDGE_FLAT void stage(const uint8_t* superblock, size_t panel_stride, int count, StagedBlock<Kind>* staged) {
    walk_blocks<Kind>(superblock, panel_stride, count, [&](int block, const PackedBlock<Kind>& codes, const SpanScales* scales) {
        EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            EDGE_UNROLL for (int group = 0; group < kBlockValues / 4; ++group) {
                staged[block].codes[v / kPanelVectors][group][v % kPanelVectors] = codes(group, v);
            }
            EDGE_UNROLL for (int span = 0; span < Unpack<Kind>::kBlockSpans; ++span) {
                staged[block].scales[span].scale[v] = scales[span].scale[v];
                staged[block].scales[span].offset[v] = scales[span].offset[v];
            }
        }
    });
}

template <Type Kind>
EDGE_FLAT void staged_tile(const StagedBlock<Kind>* staged, int count, const ActivationBlock* blocks, bool resume, float* sums) {
    Floats totals[kTileTokens][kTileVectors];
    start_totals(totals, resume ? sums : nullptr);
    for (const StagedBlock<Kind>* end = staged + count; staged < end; ++staged, blocks += kTileTokens) {
        add_block<Kind, StagedUnit<Kind>>(totals, *staged, staged->scales, blocks);
    }
    store_totals(totals, sums);
}

constexpr int kMostDirectTokens = kDirectTokens == 1 ? 1 : 3 * kDirectTokens;

template <Type Kind>
void multiply_quantized(const Matrix& matrix, int first_row, int rows, const Activations& input, float* sums, uint8_t* scratch) {
    constexpr Format kFormat = format_of(Kind);
    const int count = matrix.columns / kBlockValues;
    const size_t stride = panel_bytes(Kind, matrix.columns);
    const auto panel_at = [&](int row) { return matrix.data + size_t(first_row + row) / kPanelRows * stride; };
    const auto blocks_of = [&](int token) { return input.blocks + size_t(token / kTileTokens) * count * kTileTokens + token % kTileTokens; };

    if (input.tokens <= kMostDirectTokens) {
        for (int row = 0; row < rows; row += kTileRows) {
            for (int token = 0; token < input.tokens; token += kDirectTokens) {
                with_count<kDirectTokens>(input.tokens - token, [&](auto tokens) {
                    direct_tile<Kind, decltype(tokens)::value>(panel_at(row), stride, count, blocks_of(token),
                                                               sums + token * kTaskRows + row);
                });
            }
        }
        return;
    }

    static_assert(sizeof(StagedBlock<Kind>) * kSlabBlocks * (kTaskRows / kTileRows) <= kScratchBytes);
    [[maybe_unused]] const StagedUnit<Kind> unit{};
    auto* staged = reinterpret_cast<StagedBlock<Kind>*>(scratch);
    for (int first = 0; first < count; first += kSlabBlocks) {
        const int slab = lesser(kSlabBlocks, count - first);
        const size_t skipped = size_t(first) * kBlockValues / kFormat.values * kFormat.superblock_bytes;
        for (int row = 0; row < rows; row += kTileRows) stage(panel_at(row) + skipped, stride, slab, staged + row / kTileRows * slab);
        for (int token = 0; token < input.tokens; token += kTileTokens) {
            for (int row = 0; row < rows; row += kTileRows) {
                staged_tile(staged + row / kTileRows * slab, slab, blocks_of(token) + first * kTileTokens, first > 0,
                            sums + token * kTaskRows + row);
            }
        }
    }
}

}  // namespace
}  // namespace edge
