// Quantized weights times 8-bit activations: one tiled loop for every type and CPU.
//
// A few tokens wait for memory, so they unpack the weights in registers as these stream by. Many tokens
// wait for arithmetic, so the weights are first staged as bytes and floats. Both feed `add_block`, and so
// give the same bits.
#pragma once

#include "float_product.h"
#include "unpack.h"

namespace edge {
namespace {

constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kTilePanels = kTileRows / kPanelRows;
constexpr int kMostDirectTokens = 16;
constexpr int kTaskTiles = kTaskPanels / kTilePanels;
constexpr int kSlabBlocks = 32;  // staged at once, so that a task's weights stay in the second-level cache

void quantize_activations(const float* values, int columns, ActivationBlock* block) {
    for (int column = 0; column < columns; column += kBlockValues, block += kTileTokens) {
        const ByteScale scale = byte_scale<true>(values + column, kBlockValues);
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

// The CPU's vector `dot`, in the shape of a matrix unit.
template <Type Kind>
struct VectorUnit {
    template <int T, class Source>
    static EDGE_INLINE void dot(Ints (&sums)[T][kTileVectors], const Source& source, const ActivationBlock* blocks,
                                int group) {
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

// Adds one block's products to the totals of T tokens, which lie kTaskRows floats apart.
template <Type Kind, class Unit, int T, class Source>
EDGE_INLINE void add_block(float* __restrict totals, const Source& source, const SpanScales* scales,
                           const ActivationBlock* blocks) {
    constexpr int kSpans = Unpack<Kind>::kBlockSpans;
    EDGE_UNROLL for (int span = 0; span < kSpans; ++span) {
        Ints sums[T][kTileVectors];
        Unit::dot(sums, source, blocks, span * 8 / kSpans);
        EDGE_UNROLL for (int t = 0; t < T; ++t) {
            const Floats scale = splat(blocks[t].scale),
                         sum = splat(kSpans == 1 ? blocks[t].sum : blocks[t].half_sums[span]);
            EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                float* place = totals + t * kTaskRows + v * kLanes;
                Floats total = load(place);
                if constexpr (Unpack<Kind>::kHasOffset) total = multiply_add(scales[span].offset[v], sum, total);
                store(place, multiply_add(to_floats(sums[t][v]), multiply(scales[span].scale[v], scale), total));
            }
        }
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

    EDGE_INLINE const Ints* address(int group, int v) const {
        return &codes[v / kPanelVectors][group][v % kPanelVectors];
    }
    EDGE_INLINE Ints operator()(int group, int v) const { return *address(group, v); }
};

// Asks for the next share of every panel, a line from each in turn: memory serves streams best when they
// alternate finely. Not a lambda: GCC drops calls to a function that only prefetches, unless it must inline them.
template <int Bytes>
EDGE_INLINE void prefetch_panels(const uint8_t* first_panel, size_t stride) {
    EDGE_UNROLL for (int line = 0; line < Bytes; line += 64) {
        EDGE_UNROLL for (int panel = 0; panel < kTaskPanels; ++panel) {
            prefetch_stream(first_panel + panel * stride, line);
        }
    }
}

// Calls visit(tile, block, codes, scales) for `count` blocks from `first` on, reading all the panels abreast.
template <Type Kind, class Visit>
    requires(Kind != Type::ARC)
EDGE_INLINE void walk_blocks(const Panels& panels, int first, int count, const Visit& visit) {
    constexpr Format kFormat = format_of(Kind);
    constexpr int kBlocks = kFormat.values / kBlockValues;
    constexpr int kShare = kFormat.superblock_bytes / (kBlocks * kTaskTiles);
    const size_t stride = panels.stride;
    const uint8_t* superblock = panels.first + panel_bytes(Kind, first * kBlockValues);
    for (int done = 0; done < count; done += kBlocks, superblock += kFormat.superblock_bytes) {
        SpanScales scales[kTaskTiles][Unpack<Kind>::kSpans];
        EDGE_ROLLED for (int block = 0; block < kBlocks; ++block) {
            EDGE_ROLLED for (int tile = 0; tile < kTaskTiles; ++tile) {
                const uint8_t* header = superblock + tile * kTilePanels * stride;
                if (block == 0) {
                    EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                        Unpack<Kind>::scales(header + v / kPanelVectors * stride, v % kPanelVectors * kLanes,
                                             [&](int span, Floats scale, Floats offset) {
                                                 scales[tile][span].scale[v] = scale;
                                                 scales[tile][span].offset[v] = offset;
                                             });
                    }
                }
                const PackedBlock<Kind> codes{header + kFormat.header_bytes + block * kFormat.block_bytes, stride};
                prefetch_panels<kShare>(superblock + (block * kTaskTiles + tile) * kShare, stride);
                visit(tile, done + block, codes, scales[tile] + block * Unpack<Kind>::kBlockSpans);
            }
        }
    }
}

// The same for an ARC panel, where two blocks share their scales. `first` is even.
template <Type Kind, class Visit>
    requires(Kind == Type::ARC)
EDGE_INLINE void walk_blocks(const Panels& panels, int first, int count, const Visit& visit) {
    constexpr int kBytes = format_of(Kind).block_bytes, kShare = kBytes / kTaskTiles;
    const size_t stride = panels.stride;
    const uint8_t *const start = panels.first, *lines = start + arc_codes_at(panels.columns) + size_t(first) * kBytes;
    EDGE_ROLLED for (int block = 0; block < count; block += 2, lines += 2 * kBytes) {
        EDGE_ROLLED for (int tile = 0; tile < kTaskTiles; ++tile) {
            const size_t to_tile = tile * kTilePanels * stride;
            SpanScales scales;
            EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                Unpack<Kind>::arc_scales(start + to_tile + v / kPanelVectors * stride, v % kPanelVectors * kLanes,
                                         first + block, [&](Floats scale, Floats offset) {
                                             scales.scale[v] = scale;
                                             scales.offset[v] = offset;
                                         });
            }
            EDGE_UNROLL for (int half = 0; half < 2; ++half) {
                if (block + half == count) break;
                prefetch_panels<kShare>(lines + (2 * tile + half) * kShare, stride);
                visit(tile, block + half, PackedBlock<Kind>{lines + to_tile + half * kBytes, stride}, &scales);
            }
        }
    }
}

// The blocks that are multiplied in integers.
template <Type Kind>
EDGE_INLINE int coded_blocks(const Panels& panels) {
    return (panels.columns - (Kind == Type::ARC ? kArcRank : 0)) / kBlockValues;
}

// An ARC matrix's sums start from its low-rank part. That is most of a logit, so its input is not rounded.
inline void multiply_factors(const Panels& panels, const Activations& input, float* sums) {
    const size_t columns = panels.columns;
    for (size_t line = 0; line < arc_codes_at(columns); line += kLineBytes) {
        prefetch_panels<kLineBytes>(panels.first + line, panels.stride);
    }
    for (int token = 0; token < input.tokens; token += kFloatInputs) {
        multiply_floats<int8_t>(
            {reinterpret_cast<const int8_t*>(panels.first + kLineBytes), panels.stride, kArcRank,
             input.values + (token + 1) * columns - kArcRank, columns, sums + token * kTaskRows, kTaskRows, nullptr},
            kTaskPanels, input.tokens - token);
    }
}

EDGE_INLINE const ActivationBlock* blocks_of(const Activations& input, int count, unsigned token) {
    return input.blocks + size_t(token / kTileTokens) * count * kTileTokens + token % kTileTokens;
}

// Tokens is 1 for decoding, which has a loop to itself, and 0 for any number.
template <Type Kind, int Tokens>
EDGE_FLAT void multiply_directly(const Panels& panels, const Activations input, float* sums) {
    const int count = panels.columns / kBlockValues, tokens = Tokens ? Tokens : input.tokens;
    walk_blocks<Kind>(panels, 0, coded_blocks<Kind>(panels),
                      [&](int tile, int block, const PackedBlock<Kind>& codes, const SpanScales* scales) {
                          for (int token = 0; token < tokens; token += kDirectTokens) {
                              with_count<Tokens ? Tokens : kDirectTokens>(tokens - token, [&](auto some) {
                                  reload_memory();
                                  add_block<Kind, VectorUnit<Kind>, decltype(some)::value>(
                                      sums + token * kTaskRows + tile * kTileRows, codes, scales,
                                      blocks_of(input, count, token) + block * kTileTokens);
                              });
                          }
                      });
}

// Into staged[tile][block].
template <Type Kind>
EDGE_FLAT void stage(const Panels& panels, int first, int count, StagedBlock<Kind>* staged) {
    walk_blocks<Kind>(panels, first, count,
                      [&](int tile, int block, const PackedBlock<Kind>& codes, const SpanScales* scales) {
                          StagedBlock<Kind>& to = staged[tile * count + block];
                          EDGE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                              EDGE_UNROLL for (int group = 0; group < kBlockValues / 4; ++group) {
                                  to.codes[v / kPanelVectors][group][v % kPanelVectors] = codes(group, v);
                              }
                          }
                          memcpy(to.scales, scales, sizeof to.scales);
                      });
}

template <Type Kind>
EDGE_FLAT void multiply_staged(const StagedBlock<Kind>* __restrict staged, int count,
                               const ActivationBlock* __restrict blocks, float* __restrict sums) {
    for (const StagedBlock<Kind>* end = staged + count; staged < end; ++staged, blocks += kTileTokens) {
        add_block<Kind, StagedUnit<Kind>, kTileTokens>(sums, *staged, staged->scales, blocks);
    }
}

template <Type Kind>
void multiply_quantized(const Panels& panels, const Activations& input, float* sums, uint8_t* scratch) {
    memset(sums, 0, (input.tokens == 1 ? 1 : round_up(input.tokens, kTileTokens)) * kTaskRows * sizeof(float));
    if constexpr (Kind == Type::ARC) multiply_factors(panels, input, sums);
    if (input.tokens == 1) return multiply_directly<Kind, 1>(panels, input, sums);
    if constexpr (kDirectTokens > 1) {
        if (input.tokens <= kMostDirectTokens) return multiply_directly<Kind, 0>(panels, input, sums);
    }

    static_assert(sizeof(StagedBlock<Kind>) * kSlabBlocks * kTaskTiles <= kScratchBytes);
    [[maybe_unused]] const StagedUnit<Kind> unit{};
    auto* staged = reinterpret_cast<StagedBlock<Kind>*>(scratch);
    const int count = panels.columns / kBlockValues, coded = coded_blocks<Kind>(panels);
    for (int first = 0; first < coded; first += kSlabBlocks) {
        const int slab = lesser(kSlabBlocks, coded - first);
        stage(panels, first, slab, staged);
        for (int token = 0; token < input.tokens; token += kTileTokens) {
            for (int tile = 0; tile < kTaskTiles; ++tile) {
                multiply_staged(staged + tile * slab, slab, blocks_of(input, count, token) + first * kTileTokens,
                                sums + token * kTaskRows + tile * kTileRows);
            }
        }
    }
}

}  // namespace
}  // namespace edge
