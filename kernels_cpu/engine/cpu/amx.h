// AVX-512, with Intel's tile unit for the products of 16 tokens with staged weights.
#pragma once

#define EDGE_AMX
#include "avx512.h"

namespace edge {
namespace {

// Tiles 0 and 1 are the sums for two panels, 2 the activations, 3 and 4 the panels' codes.
template <int Span>
class MatrixUnit {
   public:
    MatrixUnit() {
        // Static, since GCC 12 believes that the instruction reads only the first 8 bytes.
        alignas(64) static constexpr struct {
            uint8_t palette, start_row, reserved[14];
            uint16_t row_bytes[16];
            uint8_t rows[16];
        } kShapes = {1, 0, {}, {64, 64, Span, 64, 64}, {16, 16, 16, Span / 4, Span / 4}};
        _tile_loadconfig(&kShapes);
    }
    ~MatrixUnit() { _tile_release(); }

    template <class Source>
    static EDGE_INLINE void dot(Ints (&sums)[16][2], const Source& source, const ActivationBlock* blocks,
                                int first_group) {
        reload_memory();
        _tile_zero(0);
        _tile_zero(1);
        _tile_loadd(2, blocks->codes + 4 * first_group, sizeof(ActivationBlock));
        _tile_loadd(3, source.address(first_group, 0), kLineBytes);
        _tile_loadd(4, source.address(first_group, 1), kLineBytes);
        _tile_dpbsud(0, 2, 3);
        _tile_dpbsud(1, 2, 4);
        _tile_stored(0, &sums[0][0], sizeof sums[0]);
        _tile_stored(1, &sums[0][1], sizeof sums[0]);
    }
};

}  // namespace
}  // namespace edge
