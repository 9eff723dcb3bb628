// The Python face of the engine. Every object is immutable, holds the arrays that it points into, and is
// checked when it is made, so no sequence of calls can reach outside an array. See _engine.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "levels.h"
#include "machine.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace edge;

namespace {

template <class Element, int Dimensions>
using Array = nb::ndarray<Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// A view, and the arrays behind it.
template <class View>
struct Held {
    View view;
    std::vector<nb::ndarray<nb::ro>> arrays;

    template <class Other>
    void hold(const Held<Other>& other) {
        arrays.insert(arrays.end(), other.arrays.begin(), other.arrays.end());
    }
};

template <class Any>
nb::ndarray<nb::ro> checked(const Any& array) {
    require(reinterpret_cast<uintptr_t>(array.data()) % sizeof(float) == 0, "an array must be aligned to 4 bytes");
    return nb::ndarray<nb::ro>(array);
}

int dimension(size_t size) {
    require(size <= kLargestDimension, "an array is too long");
    return int(size);
}

Buffer buffer_of(const Array<float, 2>& array) {
    checked(array);
    return {array.data(), dimension(array.shape(0)), dimension(array.shape(1))};
}

size_t matrix_bytes(const std::string& type, int rows, int columns) {
    check_shape(type_named(type), rows, columns);
    return packed_bytes(type_named(type), rows, columns);
}

KvCache even_cache(const std::string& type, int heads, int head_size, int capacity, uint8_t* data = nullptr) {
    require(type == "f16" || type == "q8", "a KV cache is f16 or q8");
    return KvCache::even(type == "f16" ? KvType::F16 : KvType::Q8, heads, head_size, capacity, data);
}

const KvHead& only_head(const Held<KvCache>& cache) {
    require(cache.view.head_count() == 1, "this takes a cache of one head");
    return cache.view.heads[0];
}

// A copy, so that no other thread can change the numbers once they are checked.
std::vector<int> copied(const Array<const int32_t, 1>& numbers) {
    checked(numbers);
    return {numbers.data(), numbers.data() + numbers.size()};
}

void bind_steps(nb::module_& module) {
    module.def("packed_bytes", matrix_bytes, "type"_a, "rows"_a, "columns"_a);
    module.def(
        "kv_bytes",
        [](const std::string& type, int heads, int head_size, int capacity) {
            return even_cache(type, heads, head_size, capacity).bytes();
        },
        "type"_a, "heads"_a, "head_size"_a, "capacity"_a);

    nb::class_<Held<Weight>>(module, "Weight");
    module.def(
        "matrix",
        [](const std::string& type, int rows, int columns, Array<const uint8_t, 1> packed) {
            require(packed.size() == matrix_bytes(type, rows, columns), "the bytes do not fit the matrix's shape");
            return Held<Weight>{Matrix{type_named(type), rows, columns, packed.data()}, {checked(packed)}};
        },
        "type"_a, "rows"_a, "columns"_a, "packed"_a.noconvert());
    module.def(
        "vector",
        [](Array<const float, 1> values) {
            return Held<Weight>{Vector{values.data(), dimension(values.size())}, {checked(values)}};
        },
        "values"_a.noconvert());

    nb::class_<Held<KvCache>>(module, "KvCache");
    module.def(
        "kv_cache",
        [](const std::string& type, int heads, int head_size, int capacity, Array<uint8_t, 1> memory) {
            require(memory.size() == even_cache(type, heads, head_size, capacity).bytes(),
                    "the bytes do not fit the cache's shape");
            return Held<KvCache>{even_cache(type, heads, head_size, capacity, memory.data()), {checked(memory)}};
        },
        "type"_a, "heads"_a, "head_size"_a, "capacity"_a, "memory"_a.noconvert());
    module.def(
        "joined_kv_cache",
        [](const std::vector<Held<KvCache>>& parts) {
            require(!parts.empty() && parts.size() <= 4096, "a KV cache has from 1 to 4096 heads");
            Held<KvCache> joined;
            for (const auto& part : parts) {
                const KvHead &head = only_head(part), &first = only_head(parts[0]);
                require(head.type == first.type && head.size == first.size, "a cache's heads must be of one kind");
                joined.view.heads.push_back(head);
                joined.hold(part);
            }
            return joined;
        },
        "heads"_a);
    module.def(
        "copy_kv",
        [](const Held<KvCache>& source, Array<const int32_t, 1> rows, const Held<KvCache>& target, int first) {
            const std::vector<int> chosen = copied(rows);
            const nb::gil_scoped_release release;
            copy_kv(only_head(source), chosen, only_head(target), first);
        },
        "source"_a, "rows"_a, "target"_a, "first"_a);

    nb::enum_<Action>(module, "Action")
        .value("NORM", Action::kNorm)
        .value("LINEAR", Action::kLinear)
        .value("GATED_LINEAR", Action::kGatedLinear)
        .value("BIAS", Action::kBias)
        .value("ADD", Action::kAdd)
        .value("ROPE", Action::kRope)
        .value("ROPE_HALVES", Action::kRopeHalves)
        .value("ATTEND", Action::kAttend);

    nb::class_<Held<Operation>>(module, "Operation");
    module.def(
        "operation",
        [](Action action, const std::vector<Array<float, 2>>& buffers, std::vector<int> slots, float epsilon) {
            Held<Operation> held{{action, {}, std::move(slots), epsilon}, {}};
            for (const auto& array : buffers) {
                require(array.is_valid(), "a buffer is missing");
                held.view.buffers.push_back(buffer_of(array));
                held.arrays.push_back(checked(array));
            }
            return held;
        },
        "action"_a, "buffers"_a.noconvert(), "slots"_a, "epsilon"_a = 0.0f);

    nb::class_<Held<Step>>(module, "Step");
    module.def(
        "step",
        [](const std::vector<Held<Operation>>& operations, const std::vector<Held<Weight>>& weights,
           const std::optional<Held<KvCache>>& cache) {
            std::vector<Operation> operation_views;
            std::vector<Weight> weight_views;
            for (const auto& held : operations) operation_views.push_back(held.view);
            for (const auto& held : weights) weight_views.push_back(held.view);
            Held<Step> step{Step(operation_views, weight_views, cache ? std::optional(cache->view) : std::nullopt), {}};
            for (const auto& held : operations) step.hold(held);
            for (const auto& held : weights) step.hold(held);
            if (cache) step.hold(*cache);
            return step;
        },
        "operations"_a, "weights"_a, "cache"_a = nb::none());
}

void bind_machine(nb::module_& module) {
    module.def("levels", [] {
        std::vector<std::pair<std::string, bool>> found;
        for (const Level& level : levels()) found.emplace_back(level.name, level.automatic);
        return found;
    });

    using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
    nb::class_<Machine>(module, "Machine")
        .def(
            "__init__",
            [](Machine* self, const std::string& level, int threads) {
                new (self) Machine(kernels_named(level), threads);
            },
            "level"_a, "threads"_a)
        // A tuple, so that no other thread can change it during the run.
        .def(
            "run",
            [](Machine& self, nb::tuple steps, int tokens, Array<const int32_t, 1> lengths, int wanted) {
                std::vector<const Step*> views;
                for (nb::handle step : steps) {
                    require(nb::isinstance<Held<Step>>(step) && nb::inst_ready(step), "not a step");
                    views.push_back(&nb::cast<const Held<Step>&>(step).view);
                }
                const std::vector<int> cached = copied(lengths);
                const nb::gil_scoped_release release;
                self.run(views, tokens, cached, wanted);
            },
            "steps"_a, "tokens"_a, "lengths"_a, "wanted"_a)
        .def(
            "score",
            [](Machine& self, const Held<KvCache>& cache, Array<const int32_t, 1> lengths, Array<float, 2> queries,
               Array<const float, 1> weights, int sinks, int window_back, int own_back, Array<float, 2> scores) {
                const std::vector<int> cached = copied(lengths);
                const Buffer query_rows = buffer_of(queries), score_rows = buffer_of(scores);
                checked(weights);
                const nb::gil_scoped_release release;
                self.score(cache.view, cached, query_rows, {weights.data(), weights.size()},
                           {sinks, window_back, own_back}, score_rows);
            },
            "cache"_a, "lengths"_a, "queries"_a.noconvert(), "weights"_a.noconvert(), "sinks"_a, "window_back"_a,
            "own_back"_a, "scores"_a.noconvert())
        .def(
            "read_kv",
            [](Machine& self, const Held<KvCache>& head, int first, Array<float, 2> keys, Array<float, 2> values) {
                const Buffer key_rows = buffer_of(keys), value_rows = buffer_of(values);
                const nb::gil_scoped_release release;
                self.read_kv(only_head(head), first, key_rows, value_rows);
            },
            "head"_a, "first"_a, "keys"_a.noconvert(), "values"_a.noconvert())
        .def(
            "read_rows",
            [](Machine& self, const Held<Weight>& weight, const std::vector<int>& rows, Array<float, 2> output) {
                require(std::holds_alternative<Matrix>(weight.view), "only a matrix has rows");
                const Buffer buffer = buffer_of(output);
                const nb::gil_scoped_release release;
                self.read_rows(std::get<Matrix>(weight.view), rows, buffer);
            },
            "matrix"_a, "rows"_a, "output"_a.noconvert())
        .def(
            "pack",
            [](Machine& self, const std::string& from, const std::string& to, int columns,
               Array<const uint8_t, 2> source, Array<uint8_t, 1> packed) {
                const int rows = dimension(source.shape(0));
                const Type type = type_named(from);
                check_shape(type, rows, columns);
                require(source.shape(1) == size_t(columns) / format_of(type).values * format_of(type).source_bytes,
                        "the source's rows have the wrong length");
                require(packed.size() == matrix_bytes(to, rows, columns), "the output has the wrong size");
                checked(source);
                checked(packed);
                const nb::gil_scoped_release release;
                self.pack(type, type_named(to), source.data(), rows, columns, packed.data());
            },
            "source_type"_a, "packed_type"_a, "columns"_a, "source"_a.noconvert(), "packed"_a.noconvert())
        .def(
            "read_memory",
            [](Machine& self, const Array<const uint8_t, 1>& bytes, int streams) {
                self.read_memory({bytes.data(), bytes.size()}, streams);
            },
            "memory"_a.noconvert(), "streams"_a, WithoutGil())
        .def("multiply_in_cache", &Machine::multiply_in_cache, "rounds"_a, WithoutGil());
}

}  // namespace

NB_MODULE(_engine, module) {
    // A daemon thread may still hold an engine when Python exits; that is no leak worth a message.
    nb::set_leak_warnings(false);
    bind_steps(module);
    bind_machine(module);
}
