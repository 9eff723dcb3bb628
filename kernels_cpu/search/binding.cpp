// The module `_search`. kernels_cpu/_search.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <stdexcept>

#include "graph.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace search;

namespace {

using Weights = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ranking = std::vector<std::pair<uint32_t, float>>;

struct Index {
    Index(size_t words, bool portable) : codes(words, portable), graph(codes) {}

    // Runs without the GIL, one call at a time.
    template <class Work>
    auto locked(const Work& work) {
        nb::gil_scoped_release release;
        std::lock_guard guard(mutex);
        return work();
    }
    Query query(const Weights& weights, float lean) const { return {codes, {weights.data(), weights.size()}, lean}; }

    Codes codes;
    Graph graph;
    std::mutex mutex;
};

Bytes view(const nb::bytes& bytes) { return {static_cast<const uint8_t*>(bytes.data()), bytes.size()}; }

size_t positive(size_t count) {
    if (count == 0) throw std::invalid_argument("a count must be at least 1");
    return count;
}

Ranking ranking(const std::vector<Scored>& best, size_t count) {
    Ranking pairs;
    for (size_t i = 0; i < std::min(count, best.size()); ++i) pairs.emplace_back(best[i].id, best[i].score);
    return pairs;
}

}  // namespace

NB_MODULE(_search, module) {
    nb::set_leak_warnings(false);  // a library left open at exit is no fault
    module.attr("PAGE_SIZE") = kPageSize;
    nb::class_<Index>(module, "Index")
        .def(nb::init<size_t, bool>(), "words"_a, "portable"_a = false)
        .def("__len__", [](Index& self) { return self.locked([&] { return self.codes.size(); }); })
        .def("load_codes",
             [](Index& self, uint32_t page, const nb::bytes& stored) {
                 self.locked([&, bytes = view(stored)] {
                     self.codes.load(page, bytes);
                     self.graph.codes_changed();
                 });
             })
        .def("load_edges",
             [](Index& self, uint32_t page, const nb::bytes& stored) {
                 self.locked([&, bytes = view(stored)] { self.graph.load(page, bytes); });
             })
        .def("store_edges",
             [](Index& self, uint32_t page) {
                 const auto stored = self.locked([&] { return self.graph.store(page); });
                 return nb::bytes(stored.data(), stored.size());
             })
        .def("take_changed_pages",
             [](Index& self) { return self.locked([&] { return self.graph.take_changed_pages(); }); })
        .def("neighbours",
             [](Index& self, uint32_t id) {
                 return self.locked([&] {
                     const auto ids = self.graph.neighbours(id);
                     return std::vector<uint32_t>(ids.begin(), ids.end());
                 });
             })
        .def("unlink",
             [](Index& self, const nb::bytes& gone) {
                 self.locked([&, bytes = view(gone)] { self.graph.unlink(bytes); });
             })
        .def("link", [](Index& self, uint32_t first,
                        size_t limit) { return self.locked([&] { return self.graph.link(first, positive(limit)); }); })
        .def("estimates",
             [](Index& self, const Weights& weights, float lean, const std::vector<uint32_t>& ids) {
                 return self.locked([&] {
                     const Query query = self.query(weights, lean);
                     std::vector<float> estimates;
                     for (uint32_t id : ids) {
                         if (!self.codes.has(id)) throw std::invalid_argument("a chunk with no code");
                         estimates.push_back(query.estimate(id));
                     }
                     return estimates;
                 });
             })
        .def("scan",
             [](Index& self, const Weights& weights, float lean, size_t count, const nb::bytes& allowed) {
                 return self.locked([&, bytes = view(allowed)] {
                     return ranking(self.query(weights, lean).scan(positive(count), bytes), count);
                 });
             })
        .def("walk", [](Index& self, const Weights& weights, float lean, size_t count, size_t width) {
            return self.locked([&] {
                return ranking(self.graph.walk(self.query(weights, lean), std::max(positive(count), width)), count);
            });
        });
}
