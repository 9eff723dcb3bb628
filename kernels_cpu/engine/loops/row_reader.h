// A panel's rows as floats. Unpacking yields a whole vector of rows, so neighbours are read together.
#pragma once

#include "unpack.h"

namespace edge {
namespace {

// Some lanes of the vector that starts at row `vector` of a panel. The first of them goes to `values`.
struct WantedRows {
    int vector;
    Rows lanes;
    int columns;
    float* values;

    EDGE_INLINE float* row(int lane) const { return values + size_t(lane - lanes.first) * columns; }
};

template <class Element>
void read_unquantized_rows(const uint8_t* panel, const WantedRows& wanted) {
    const Element* elements = reinterpret_cast<const Element*>(panel) + wanted.vector;
    for (int column = 0; column < wanted.columns; ++column, elements += kPanelRows) {
        float lanes[kLanes];
        store(lanes, load(elements));
        for (int lane = wanted.lanes.first; lane < wanted.lanes.end; ++lane) wanted.row(lane)[column] = lanes[lane];
    }
}

struct LaneScales {
    float scale[kLanes], offset[kLanes];

    EDGE_INLINE void set(Floats scales, Floats offsets) {
        store(scale, scales);
        store(offset, offsets);
    }
};

template <Type Kind>
EDGE_INLINE void read_block(const uint8_t* lines, const LaneScales* scales, const WantedRows& wanted, int column) {
    constexpr int kGroups = kBlockValues / 4, kSpan = format_of(Kind).span;
    uint8_t groups[kGroups][kLanes][4];
    EDGE_UNROLL for (int group = 0; group < kGroups; ++group) {
        store_ints(groups[group], Unpack<Kind>::codes(lines + 4 * wanted.vector, group));
    }
    for (int lane = wanted.lanes.first; lane < wanted.lanes.end; ++lane) {
        uint8_t codes[kBlockValues];
        EDGE_UNROLL for (int group = 0; group < kGroups; ++group) memcpy(codes + 4 * group, groups[group][lane], 4);
        float* values = wanted.row(lane) + column;
        for (int span = 0; span < kBlockValues / kSpan; ++span) {
            const float scale = scales[span].scale[lane], offset = scales[span].offset[lane];
            for (int i = span * kSpan; i < (span + 1) * kSpan; ++i) {
                values[i] = scale * float(Unpack<Kind>::kBiased ? codes[i] : int8_t(codes[i])) + offset;
            }
        }
    }
}

template <Type Kind>
void read_quantized_rows(const uint8_t* panel, const WantedRows& wanted) {
    using Weights = Unpack<Kind>;
    constexpr Format kFormat = Weights::kFormat;
    for (int column = 0; column < wanted.columns; column += kFormat.values, panel += kFormat.superblock_bytes) {
        LaneScales scales[Weights::kSpans];
        Weights::scales(panel, wanted.vector,
                        [&](int span, Floats scale, Floats offset) { scales[span].set(scale, offset); });
        for (int block = 0; block < kFormat.values / kBlockValues; ++block) {
            read_block<Kind>(panel + kFormat.header_bytes + block * kFormat.block_bytes,
                             scales + block * Weights::kBlockSpans, wanted, column + block * kBlockValues);
        }
    }
}

template <>
inline void read_quantized_rows<Type::ARC>(const uint8_t* panel, const WantedRows& wanted) {
    const int coded = wanted.columns - kArcRank;
    const uint8_t* lines = panel + arc_codes_at(wanted.columns);
    for (int block = 0; block < coded / kBlockValues; ++block, lines += format_of(Type::ARC).block_bytes) {
        LaneScales scales;
        Unpack<Type::ARC>::arc_scales(panel, wanted.vector, block,
                                      [&](Floats scale, Floats offset) { scales.set(scale, offset); });
        read_block<Type::ARC>(lines, &scales, wanted, block * kBlockValues);
    }
    const uint8_t* factors = panel + kLineBytes + wanted.vector;
    for (int lane = wanted.lanes.first; lane < wanted.lanes.end; ++lane) {
        for (int i = 0; i < kArcRank; ++i) wanted.row(lane)[coded + i] = int8_t(factors[i * kPanelRows + lane]);
    }
}

}  // namespace
}  // namespace edge
