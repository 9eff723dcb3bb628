#include "codes.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif

static_assert(std::endian::native == std::endian::little, "stored bits are read as words");

namespace search {
namespace {

constexpr size_t kMaxWords = 512;
constexpr size_t kBitmapBytes = kPageSize / 8;
// For normal weights, three levels keep the most (81% of the energy) when zero takes those under 0.61 deviations.
constexpr double kZeroLevel = 0.61;
// The rounded query wrongly rules out a code on the threshold about once in 30,000 times.
constexpr double kMarginDeviations = 4;

constexpr auto kBestFirst = [](const Scored& a, const Scored& b) { return a.beats(b); };

}  // namespace

float Best::threshold() const {
    return heap_.size() < capacity_ ? -std::numeric_limits<float>::infinity() : heap_.front().score;
}

bool Best::offer(Scored item) {
    if (heap_.size() == capacity_) {
        if (!item.beats(heap_.front())) return false;
        std::pop_heap(heap_.begin(), heap_.end(), kBestFirst);
        heap_.pop_back();
    }
    heap_.push_back(item);
    std::push_heap(heap_.begin(), heap_.end(), kBestFirst);
    return true;
}

std::vector<Scored> Best::take_sorted() {
    std::sort_heap(heap_.begin(), heap_.end(), kBestFirst);
    return std::move(heap_);
}

Codes::Codes(size_t words, bool portable) : counters(bit_counters(portable)), words_(words) {
    if (words == 0 || words > kMaxWords) throw std::invalid_argument("a code has from 1 to 512 words");
}

uint64_t* Codes::place_of(uint32_t page) {
    const size_t page_words = kPageSize * words_, pages_a_slab = (kSlabBytes / 8 - kPaddingWords) / page_words;
    if (page / pages_a_slab >= slabs_.size()) slabs_.resize(page / pages_a_slab + 1);
    auto& slab = slabs_[page / pages_a_slab];
    if (!slab) {
        slab.reset(static_cast<uint64_t*>(::operator new(kSlabBytes, std::align_val_t{kSlabBytes})));
#ifdef MADV_HUGEPAGE
        madvise(slab.get(), kSlabBytes, MADV_HUGEPAGE);
#endif
        std::memset(slab.get(), 0, kSlabBytes);
    }
    return slab.get() + page % pages_a_slab * page_words;
}

void Codes::load(uint32_t number, Bytes stored) {
    if (number >= kMaxPages || stored.size() < kBitmapBytes) throw std::invalid_argument("a bad page of codes");
    const size_t bytes = words_ * 8;
    size_t count = 0;
    for (uint8_t byte : stored.first(kBitmapBytes)) count += std::popcount(byte);
    if (stored.size() != kBitmapBytes + count * (bytes + 2))
        throw std::invalid_argument("a page of codes of the wrong size");
    const Bytes records = stored.subspan(kBitmapBytes);
    for (size_t i = 0; i < count; ++i)
        if (!records[i * (bytes + 2) + bytes + 1]) throw std::invalid_argument("a code with no scale");

    auto fresh = count ? std::make_unique<Page>(Page{place_of(number)}) : nullptr;
    if (number >= pages_.size()) pages_.resize(number + 1);
    const uint8_t* record = records.data();
    for (uint32_t slot = 0; slot < kPageSize; ++slot) {
        if (!(stored[slot / 8] >> slot % 8 & 1)) continue;
        std::memcpy(fresh->bits + slot * words_, record, bytes);
        fresh->lean[slot] = static_cast<int8_t>(record[bytes]);
        fresh->scale[slot] = record[bytes + 1];
        record += bytes + 2;
    }
    if (const Page* old = page(number)) size_ -= kPageSize - std::count(old->scale.begin(), old->scale.end(), 0);
    size_ += count;
    pages_[number] = std::move(fresh);
}

Query::Query(const Codes& codes, std::span<const float> weights, float lean_weight)
    : codes_(codes), lean_weight_(lean_weight), signs_(codes.words() + kPaddingWords), mask_(signs_) {
    if (weights.size() != codes.words() * 64) throw std::invalid_argument("a query needs a weight for each bit");
    double energy = 0;
    for (float weight : weights) energy += static_cast<double>(weight) * weight;
    if (!(energy + std::fabs(lean_weight) < 1e12)) throw std::invalid_argument("a query's weights must be finite");

    byte_sums_.resize(weights.size() / 8 * 256);
    for (size_t byte = 0; byte < weights.size() / 8; ++byte) {
        float* sums = &byte_sums_[byte * 256];
        for (size_t bit = 0; bit < 8; ++bit) sums[0] -= weights[byte * 8 + bit];
        for (unsigned value = 1; value < 256; ++value)
            sums[value] = sums[value & (value - 1)] + 2 * weights[byte * 8 + std::countr_zero(value)];
    }

    const double cutoff = kZeroLevel * std::sqrt(energy / static_cast<double>(weights.size()));
    double kept = 0, magnitude = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
        if (std::fabs(weights[i]) <= cutoff) continue;
        mask_[i / 64] |= uint64_t{1} << i % 64;
        signs_[i / 64] |= static_cast<uint64_t>(weights[i] > 0) << i % 64;
        kept += 1;
        magnitude += std::fabs(weights[i]);
    }
    // This level leaves the rounding error at right angles to the query, so that it is unbiased for every code.
    const double level = kept ? energy / magnitude : 0;
    const double deviation = std::sqrt(std::max(level * level * kept - energy, 0.0));
    ceiling_ = static_cast<float>(level * kept + kMarginDeviations * deviation);
    step_ = static_cast<float>(2 * level);
}

float Query::estimate(uint32_t id) const {
    const uint64_t* bits = codes_.bits(id);
    const float* sums = byte_sums_.data();
    float lanes[4] = {};
    for (size_t w = 0; w < codes_.words(); ++w)
        for (unsigned byte = 0; byte < 8; ++byte, sums += 256) lanes[byte % 4] += sums[bits[w] >> 8 * byte & 255];
    const Codes::Page& page = *codes_.page(id / kPageSize);
    const float sum = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
    return lean_weight_ * page.lean[id % kPageSize] + page.scale[id % kPageSize] * sum;
}

std::vector<Scored> Query::scan(size_t count, Bytes allowed) const {
    Best best(count);
    std::array<uint16_t, kPageSize> disagreements;
    std::array<uint8_t, kPageSize> hopeful;
    for (uint32_t first = 0; first < codes_.end(); first += kPageSize) {
        const Codes::Page* page = codes_.page(first / kPageSize);
        if (!page) continue;
        codes_.counters.masked_distances(signs_.data(), mask_.data(), page->bits, codes_.words(), kPageSize,
                                         disagreements.data());
        const float threshold = best.threshold();
        for (uint32_t slot = 0; slot < kPageSize; ++slot) {
            const float sum = ceiling_ - step_ * disagreements[slot];
            hopeful[slot] = lean_weight_ * page->lean[slot] + page->scale[slot] * sum >= threshold;
        }
        for (uint32_t slot = 0; const void* next = std::memchr(hopeful.data() + slot, 1, kPageSize - slot); ++slot) {
            slot = static_cast<uint32_t>(static_cast<const uint8_t*>(next) - hopeful.data());
            const uint32_t id = first + slot;
            if (page->scale[slot] && (allowed.empty() || (id < allowed.size() && allowed[id])))
                best.offer({estimate(id), id});
        }
    }
    return best.take_sorted();
}

}  // namespace search
