#include "graph.h"

#include <bit>
#include <queue>
#include <stdexcept>

namespace search {
namespace {

constexpr size_t kChosenEdges = 8;
constexpr size_t kHubEdges = 64, kPrunedHubEdges = 48;
constexpr size_t kLinkWidth = 64;
// A walk that starts outside its target's cluster may never find it, so it starts from the nearest of a large sample.
constexpr size_t kNodesASample = 64, kFewestSamples = 1024, kMostSamples = 16384;
constexpr size_t kWalkEntries = 128, kLinkEntries = 16;
constexpr size_t kHeaderBytes = 1 + kPageSize;

inline void prefetch([[maybe_unused]] const uint64_t* code, [[maybe_unused]] size_t words) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(code);
    __builtin_prefetch(code + words - 1);
#endif
}

}  // namespace

void Graph::load(uint32_t number, Bytes stored) {
    if (number >= kMaxPages || stored.size() < kHeaderBytes || stored[0] > 32)
        throw std::invalid_argument("a bad page of edges");
    const unsigned width = stored[0];
    auto page = std::make_unique<Page>();
    for (uint32_t slot = 0; slot < kPageSize; ++slot) {
        if (stored[1 + slot] > kHubEdges) throw std::invalid_argument("a node with too many edges");
        page->starts[slot + 1] = static_cast<uint16_t>(page->starts[slot] + stored[1 + slot]);
    }
    page->ids.resize(page->starts.back());
    if (stored.size() != kHeaderBytes + (page->ids.size() * width + 7) / 8)
        throw std::invalid_argument("a page of edges of the wrong size");
    const uint8_t* next = stored.data() + kHeaderBytes;
    uint64_t pending = 0;
    unsigned held = 0;
    for (uint32_t& id : page->ids) {
        for (; held < width; held += 8) pending |= uint64_t{*next++} << held;
        id = static_cast<uint32_t>(pending & ((uint64_t{1} << width) - 1));
        pending >>= width;
        held -= width;
    }
    if (number >= pages_.size()) pages_.resize(number + 1);
    pages_[number] = std::move(page);
    entries_.clear();
}

std::vector<uint8_t> Graph::store(uint32_t number) const {
    std::vector<uint8_t> stored(kHeaderBytes);
    if (number >= pages_.size() || !pages_[number]) return stored;
    const Page& page = *pages_[number];
    uint32_t all_bits = 0;
    for (uint32_t id : page.ids) all_bits |= id;
    const auto width = static_cast<unsigned>(std::bit_width(all_bits));
    stored[0] = static_cast<uint8_t>(width);
    for (uint32_t slot = 0; slot < kPageSize; ++slot)
        stored[1 + slot] = static_cast<uint8_t>(page.starts[slot + 1] - page.starts[slot]);
    uint64_t pending = 0;
    unsigned held = 0;
    for (uint32_t id : page.ids) {
        pending |= uint64_t{id} << held;
        for (held += width; held >= 8; held -= 8, pending >>= 8) stored.push_back(static_cast<uint8_t>(pending));
    }
    if (held) stored.push_back(static_cast<uint8_t>(pending));
    return stored;
}

std::vector<uint32_t> Graph::take_changed_pages() {
    std::vector<uint32_t> numbers;
    for (uint32_t number = 0; number < pages_.size(); ++number) {
        if (!pages_[number] || !pages_[number]->changed) continue;
        pages_[number]->changed = false;
        numbers.push_back(number);
    }
    return numbers;
}

std::span<const uint32_t> Graph::neighbours(uint32_t id) const {
    if (id / kPageSize >= pages_.size() || !pages_[id / kPageSize]) return {};
    const Page& page = *pages_[id / kPageSize];
    return {page.ids.data() + page.starts[id % kPageSize], page.ids.data() + page.starts[id % kPageSize + 1]};
}

void Graph::set_neighbours(uint32_t id, std::span<const uint32_t> ids) {
    const uint32_t number = id / kPageSize, slot = id % kPageSize;
    if (number >= pages_.size()) pages_.resize(number + 1);
    if (!pages_[number]) pages_[number] = std::make_unique<Page>();
    Page& page = *pages_[number];
    const int growth = static_cast<int>(ids.size()) - (page.starts[slot + 1] - page.starts[slot]);
    // Doubling would leave a third of the graph's memory unused.
    if (page.ids.size() + kHubEdges > page.ids.capacity()) page.ids.reserve(page.ids.size() + 2 * kPageSize);
    const auto start = page.ids.begin() + page.starts[slot];
    if (growth > 0)
        page.ids.insert(start, static_cast<size_t>(growth), 0);
    else
        page.ids.erase(start, start - growth);
    std::copy(ids.begin(), ids.end(), page.ids.begin() + page.starts[slot]);
    for (uint32_t later = slot + 1; later <= kPageSize; ++later)
        page.starts[later] = static_cast<uint16_t>(page.starts[later] + growth);
    page.changed = true;
}

// Scores are negated distances to the node whose neighbours these are to be. A candidate that is nearer to one
// already chosen can be reached through it, so it is taken only to make up the number.
std::vector<uint32_t> Graph::diverse(const std::vector<Scored>& nearest_first, size_t count) const {
    std::vector<uint32_t> chosen, passed;
    for (const Scored& candidate : nearest_first) {
        if (chosen.size() == count) break;
        const float reach = std::max(-candidate.score, 1.0f);
        const bool covered = std::any_of(chosen.begin(), chosen.end(), [&](uint32_t other) {
            return static_cast<float>(codes_.distance(candidate.id, other)) < reach;
        });
        (covered ? passed : chosen).push_back(candidate.id);
    }
    passed.resize(std::min(passed.size(), count - chosen.size()));
    chosen.insert(chosen.end(), passed.begin(), passed.end());
    return chosen;
}

void Graph::add_edge(uint32_t from, uint32_t to) {
    const auto present = neighbours(from);
    if (std::find(present.begin(), present.end(), to) != present.end()) return;
    std::vector<uint32_t> ids(present.begin(), present.end());
    if (ids.size() == kHubEdges) {
        Best nearest(kHubEdges);
        for (uint32_t id : ids)
            if (codes_.has(id)) nearest.offer({-static_cast<float>(codes_.distance(from, id)), id});
        ids = diverse(nearest.take_sorted(), kPrunedHubEdges);
    }
    ids.push_back(to);
    set_neighbours(from, ids);
}

void Graph::choose_entries() {
    entries_.clear();
    for (uint32_t id = 0; id < codes_.end(); ++id)
        if (codes_.has(id) && !neighbours(id).empty()) entries_.push_back(id);
    // With no edge yet, any node starts the graph.
    for (uint32_t id = 0; entries_.empty() && id < codes_.end(); ++id)
        if (codes_.has(id)) entries_.push_back(id);
    const size_t wanted = std::clamp(entries_.size() / kNodesASample, kFewestSamples, kMostSamples);
    std::vector<uint32_t> sample(std::min(entries_.size(), wanted));
    const size_t words = codes_.words();
    entry_distances_.resize((sample.size() + 3) / 4 * 4);
    entry_bits_.resize(entry_distances_.size() * words + kPaddingWords);
    for (size_t i = 0; i < sample.size(); ++i) {
        sample[i] = entries_[i * entries_.size() / sample.size()];
        std::copy_n(codes_.bits(sample[i]), words, &entry_bits_[i * words]);
    }
    entries_ = std::move(sample);
}

std::vector<Scored> Graph::nearest_entries(const uint64_t* signs, const uint64_t* mask, size_t count) {
    codes_.counters.masked_distances(signs, mask, entry_bits_.data(), codes_.words(), entry_distances_.size(),
                                     entry_distances_.data());
    Best nearest(count);
    int farthest = UINT16_MAX;
    for (size_t i = 0; i < entries_.size(); ++i) {
        if (entry_distances_[i] >= farthest) continue;
        nearest.offer({-static_cast<float>(entry_distances_[i]), entries_[i]});
        if (i >= count) farthest = static_cast<int>(-nearest.threshold());
    }
    return nearest.take_sorted();
}

template <class Score>
std::vector<Scored> Graph::explore(const Score& score, const std::vector<Scored>& entries, size_t width) {
    const auto worse = [](const Scored& a, const Scored& b) { return b.beats(a); };
    std::priority_queue<Scored, std::vector<Scored>, decltype(worse)> frontier(worse);
    Best best(width);
    std::vector<uint32_t> met;
    seen_.resize(codes_.end());
    size_t scored = 0;
    const auto meet = [&](uint32_t id) {
        if (!codes_.has(id) || seen_[id]) return;
        met.push_back(id);
        seen_[id] = true;
        prefetch(codes_.bits(id), codes_.words());
    };

    for (const Scored& entry : entries) meet(entry.id);
    while (true) {
        for (; scored < met.size(); ++scored) {
            const Scored node{score(met[scored]), met[scored]};
            if (best.offer(node)) frontier.push(node);
        }
        if (frontier.empty() || frontier.top().score < best.threshold()) break;
        const uint32_t nearest = frontier.top().id;
        frontier.pop();
        for (uint32_t id : neighbours(nearest)) meet(id);
    }
    for (uint32_t id : met) seen_[id] = false;
    return best.take_sorted();
}

std::vector<Scored> Graph::walk(const Query& query, size_t width) {
    if (entries_.empty()) choose_entries();
    const auto entries = nearest_entries(query.signs(), query.mask(), kWalkEntries);
    return explore([&](uint32_t id) { return query.estimate(id); }, entries, width);
}

void Graph::unlink(Bytes gone) {
    const auto is_gone = [&](uint32_t id) { return id < gone.size() && gone[id]; };
    std::vector<uint32_t> kept;
    for (uint32_t id = 0; id < pages_.size() * kPageSize; ++id) {
        const auto present = neighbours(id);
        kept.clear();
        if (!is_gone(id)) std::remove_copy_if(present.begin(), present.end(), std::back_inserter(kept), is_gone);
        if (kept.size() != present.size()) set_neighbours(id, kept);
    }
    entries_.clear();
}

uint32_t Graph::link(uint32_t first, size_t limit) {
    choose_entries();
    std::vector<uint64_t> every_bit(codes_.words() + kPaddingWords);
    std::fill_n(every_bit.begin(), codes_.words(), ~uint64_t{0});
    uint32_t id = first;
    for (size_t linked = 0; id < codes_.end() && linked < limit; ++id) {
        if (!codes_.has(id) || neighbours(id).size() >= kChosenEdges) continue;
        const auto nearness = [&](uint32_t other) { return -static_cast<float>(codes_.distance(id, other)); };
        auto nearest = explore(nearness, nearest_entries(codes_.bits(id), every_bit.data(), kLinkEntries), kLinkWidth);
        std::erase_if(nearest, [&](const Scored& node) { return node.id == id; });
        for (uint32_t other : diverse(nearest, kChosenEdges)) {
            add_edge(id, other);
            add_edge(other, id);
        }
        // A young graph grows fast, and its entries must keep up.
        if (std::has_single_bit(++linked) && linked >= kChosenEdges) choose_entries();
    }
    entries_.clear();
    return id;
}

}  // namespace search
