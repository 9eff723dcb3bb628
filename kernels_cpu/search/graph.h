// LEANN's pruned proximity graph, built from the codes alone.
//
// A node chooses few edges of its own, but accepts many in return. The few nodes that most others choose grow into
// hubs which carry the searches, while the mean degree stays under twice the number chosen.
#pragma once

#include "codes.h"

namespace search {

class Graph {
   public:
    explicit Graph(const Codes& codes) : codes_(codes) {}

    // A stored page is the width of an id in bits, a byte with each node's degree, then the ids, packed low bit first.
    void load(uint32_t page, Bytes stored);
    std::vector<uint8_t> store(uint32_t page) const;
    std::vector<uint32_t> take_changed_pages();
    void codes_changed() { entries_.clear(); }

    std::span<const uint32_t> neighbours(uint32_t id) const;
    // Drops every edge from or to the ids whose byte in `gone` is not zero.
    void unlink(Bytes gone);
    // Finds neighbours for up to `limit` nodes that have too few, new or bereaved, from the id `first` on.
    // Returns the id to go on from.
    uint32_t link(uint32_t first, size_t limit);
    // The best `width` nodes that a best-first walk meets.
    std::vector<Scored> walk(const Query& query, size_t width);

   private:
    struct Page {
        std::array<uint16_t, kPageSize + 1> starts{};
        std::vector<uint32_t> ids;
        bool changed = false;
    };

    void set_neighbours(uint32_t id, std::span<const uint32_t> ids);
    void add_edge(uint32_t from, uint32_t to);
    std::vector<uint32_t> diverse(const std::vector<Scored>& nearest_first, size_t count) const;
    void choose_entries();
    std::vector<Scored> nearest_entries(const uint64_t* signs, const uint64_t* mask, size_t count);
    template <class Score>
    std::vector<Scored> explore(const Score& score, const std::vector<Scored>& entries, size_t width);

    const Codes& codes_;
    std::vector<std::unique_ptr<Page>> pages_;
    std::vector<uint32_t> entries_;     // an even sample of the linked nodes, in place of HNSW's upper layers
    std::vector<uint64_t> entry_bits_;  // their codes, side by side
    std::vector<uint16_t> entry_distances_;
    std::vector<bool> seen_;  // all false between walks
};

}  // namespace search
