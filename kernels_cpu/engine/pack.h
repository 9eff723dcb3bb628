// Rearranges a checkpoint's rows into a panel, without changing any value.
#pragma once

#include "formats.h"

namespace edge {

// Up to 16 rows in GGUF's own layout. Rows that are missing become zeros.
void pack_panel(Type type, const uint8_t* rows, int count, int columns, uint8_t* panel);

}  // namespace edge
