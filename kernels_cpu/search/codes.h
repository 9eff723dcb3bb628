// One-bit codes in memory, and the estimate of a query's cosine with each. index/quantizer.py makes them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "popcount.h"

namespace search {

// Chunk ids are stored and loaded in pages, both codes and edges.
constexpr uint32_t kPageSize = 256;
constexpr uint32_t kMaxPages = 1u << 20;

using Bytes = std::span<const uint8_t>;

struct Scored {
    float score;
    uint32_t id;
    // Ties go to the lower id, so that results never depend on the order of the visit.
    bool beats(const Scored& other) const { return score > other.score || (score == other.score && id < other.id); }
};

// The best few of what it is offered.
class Best {
   public:
    explicit Best(size_t capacity) : capacity_(capacity) {}
    float threshold() const;
    bool offer(Scored item);
    std::vector<Scored> take_sorted();

   private:
    size_t capacity_;
    std::vector<Scored> heap_;  // the worst on top
};

class Codes {
   public:
    struct Page {
        uint64_t* bits = nullptr;  // in a slab
        std::array<int8_t, kPageSize> lean{};
        std::array<uint8_t, kPageSize> scale{};  // zero where the id is not in use
    };

    Codes(size_t words, bool portable);

    // A stored page is a bitmap of the ids in use, then a record for each: its bits, its lean and its scale.
    void load(uint32_t page, Bytes stored);

    size_t words() const { return words_; }
    size_t size() const { return size_; }
    uint32_t end() const { return static_cast<uint32_t>(pages_.size()) * kPageSize; }
    const Page* page(uint32_t number) const { return number < pages_.size() ? pages_[number].get() : nullptr; }
    bool has(uint32_t id) const {
        const Page* found = page(id / kPageSize);
        return found && found->scale[id % kPageSize];
    }
    const uint64_t* bits(uint32_t id) const { return pages_[id / kPageSize]->bits + id % kPageSize * words_; }
    uint32_t distance(uint32_t a, uint32_t b) const { return counters.distance(bits(a), bits(b), words_); }

    const BitCounters counters;

   private:
    // A scan is bound by memory, and by address translation most of all: a slab is one of the CPU's large pages.
    static constexpr size_t kSlabBytes = 2 << 20;
    struct FreeSlab {
        void operator()(uint64_t* slab) const { ::operator delete(slab, std::align_val_t{kSlabBytes}); }
    };

    uint64_t* place_of(uint32_t page);

    size_t words_, size_ = 0;
    std::vector<std::unique_ptr<uint64_t, FreeSlab>> slabs_;
    std::vector<std::unique_ptr<Page>> pages_;
};

// The estimate for a code is `lean_weight * lean + scale * sum(±weights)`, with plus where its bit is set.
class Query {
   public:
    Query(const Codes& codes, std::span<const float> weights, float lean_weight);

    float estimate(uint32_t id) const;
    const uint64_t* signs() const { return signs_.data(); }
    const uint64_t* mask() const { return mask_.data(); }
    // The best codes. Where `allowed` is not empty, only those whose byte in it is not zero.
    std::vector<Scored> scan(size_t count, Bytes allowed) const;

   private:
    const Codes& codes_;
    float lean_weight_;
    std::vector<float> byte_sums_;  // for each byte of a code, the sum for each of its 256 values
    // The weights rounded to -1, 0 or 1 bound the sum by `ceiling_ - step_ * disagreements`, at one popcount a word.
    std::vector<uint64_t> signs_, mask_;
    float ceiling_, step_;
};

}  // namespace search
