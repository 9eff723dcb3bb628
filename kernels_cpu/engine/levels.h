// The instruction sets that this build has and this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace edge {

struct Level {
    std::string name;
    const Kernels* kernels;
    bool automatic;  // may be chosen without being asked for
};

// Best first; the last is always "portable".
const std::vector<Level>& levels();

// Throws std::invalid_argument for a level that cannot run here.
const Kernels& kernels_named(const std::string& name);

}  // namespace edge
