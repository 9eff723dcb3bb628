// A step: recorded operations, with weights in their slots and a KV cache, checked once and then replayed.
//
// Nothing here owns memory. Whoever makes a step keeps its buffers alive.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "formats.h"

namespace edge {

// No dimension is larger, so that products of two fit easily and sums of a few fit an int.
constexpr int kLargestDimension = 1 << 24;

inline void require(bool holds, const char* otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
}

Type type_named(const std::string& name);
void check_shape(Type type, int rows, int columns);

// A row of floats for each token.
struct Buffer {
    float* data;
    int rows, width;

    float* row(int token) const { return data + size_t(token) * width; }
};

struct Vector {
    const float* data;
    int size;
};

using Weight = std::variant<Matrix, Vector>;

// One layer's heads. They share a type and a size; each has its own capacity and memory.
struct KvCache {
    std::vector<KvHead> heads;

    // Heads of one capacity, one after another in `data`.
    static KvCache even(KvType type, int heads, int head_size, int value_size, int capacity, uint8_t* data);
    int head_count() const { return int(heads.size()); }
    int head_size() const { return heads[0].size; }
    int value_size() const { return heads[0].value_size; }
    size_t bytes() const { return heads.size() * heads[0].layout.end; }  // of an even cache
    // Throws unless `lengths` has an entry for each head, with room for `count` rows after it.
    void check_room(std::span<const int> lengths, int count) const;
};

// Copies some rows of a head, bit for bit, to the rows from `first` of another of its kind.
void copy_kv(const KvHead& from, std::span<const int> rows, const KvHead& to, int first);

enum class Action {
    kNorm,         // input, output; a vector. Each run of the vector's length is normed alone.
    kLinear,       // input, outputs...; a matrix for each output
    kGatedLinear,  // input, output; the gate and up matrices
    kBias,         // values; a vector
    kAdd,          // values, addends
    kScale,        // values
    kRope,         // values, rotations (cosines, then sines, for one head); the second kind pairs i with i + half
    kRopeHalves,
    kAttend,        // queries, keys, values, output
    kHeadLinear,    // input, output; a matrix, with a share of its rows for each run of its columns in the input
    kAttendLatent,  // rotated queries, keys, latents, latent queries, output
};

struct Operation {
    Action action;
    std::vector<Buffer> buffers;
    std::vector<int> slots;
    float constant = 0;  // a norm's epsilon, a scale, or the factor on latent attention's (MLA's) scores
};

class Step {
   public:
    // Throws std::invalid_argument unless every operation stays within its buffers.
    Step(std::vector<Operation> operations, std::vector<Weight> weights, std::optional<KvCache> cache);

    const std::vector<Operation>& operations() const { return operations_; }
    const std::optional<KvCache>& cache() const { return cache_; }
    int most_tokens() const { return most_tokens_; }
    const Matrix& matrix(const Operation& operation, size_t index) const { return weight<Matrix>(operation, index); }
    const Vector& vector(const Operation& operation, size_t index) const { return weight<Vector>(operation, index); }

   private:
    template <class Kind>
    const Kind& weight(const Operation& operation, size_t index) const {
        const Kind* found = std::get_if<Kind>(&weights_[operation.slots[index]]);
        require(found, "a slot holds the wrong kind of weight");
        return *found;
    }
    void check(const Operation& operation) const;

    std::vector<Operation> operations_;
    std::vector<Weight> weights_;
    std::optional<KvCache> cache_;
    int most_tokens_ = kLargestDimension;
};

}  // namespace edge
