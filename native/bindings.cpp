// The only file that knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "blocks.h"
#include "check.h"
#include "numerics.h"
#include "operation.h"
#include "top.h"

namespace nb = nanobind;
using namespace forerun;
using namespace nb::literals;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// While Python exits, it ends a thread that asks for the GIL by unwinding its stack, which aborts
// the process in C++. Such a thread sleeps here instead, as from Python 3.14 on.
struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  ~WithoutGil() noexcept(false) {
    struct Trap {
      bool set = true;
      ~Trap() {
        while (set) pause();
      }
    } trap;
    PyEval_RestoreThread(state);
    trap.set = false;
  }
};

Format named_format(Name name) {
  for (int i = 0; i < kFormats; ++i)
    if (name == format_name(Format(i))) return Format(i);
  throw std::invalid_argument("the cpu engine has no such format");
}

void make_matrix(Matrix* self, std::shared_ptr<Machine> machine, Array<const uint8_t, 2> bytes,
                 Name stored_as, Name packed_as, std::vector<uint32_t> grid) {
  const Format from = named_format(stored_as), to = named_format(packed_as);
  require(from != Format::Q8_B && from != Format::F16_F32 && from != Format::BF16_F32,
          "no file stores weights in that format");
  const BlockSize size = block_size(from);
  const size_t rest = bytes.shape(1) % size.bytes;
  const size_t short_block = from == Format::FP8 && rest > sizeof(float) ? rest - sizeof(float) : 0;
  require(rest == 0 || short_block, "the stored rows hold no whole number of floats or blocks");
  const StoredMatrix stored{reinterpret_cast<const char*>(bytes.data()), from, bytes.shape(1),
                            checked_size(bytes.shape(0), "a matrix has no outputs, or too many"),
                            checked_size(bytes.shape(1) / size.bytes * size.weights + short_block,
                                         "a matrix has no inputs, or too many")};
  const WithoutGil released;
  new (self) Matrix(machine, stored, to, std::move(grid));
}

void multiply(const Matrix& matrix, Array<const float, 2> x, Array<float, 2> out) {
  require(x.shape(0) == out.shape(0) && x.shape(1) == round_up(matrix.inputs, kGroup) &&
              out.shape(1) == round_up(matrix.outputs, kGroup),
          "the arrays do not fit the matrix in whole groups");
  const WithoutGil released;
  matrix.multiply_rows({const_cast<float*>(x.data()), ptrdiff_t(x.shape(1))}, x.shape(0),
                       {out.data(), ptrdiff_t(out.shape(1))});
}

void read_outputs(const Matrix& matrix, Array<const int64_t, 1> ids, Array<float, 2> out) {
  require(out.shape(0) == ids.size() && out.shape(1) == size_t(matrix.inputs),
          "an array has the wrong shape");
  const WithoutGil released;
  for (size_t i = 0; i < ids.size(); ++i) {
    require(ids(i) >= 0 && ids(i) < matrix.outputs, "an id is out of range");
    matrix.read_output(ids(i), &out(i, 0));
  }
}

void borrow_openmp(Machine& machine, uintptr_t gomp_parallel, int team) {
  const WithoutGil released;
  const auto lock = machine.use();
  machine.pool.borrow(reinterpret_cast<Pool::Parallel>(gomp_parallel),
                      checked_size(team, "the team is out of range"));
}

// Each has the index of a share, a name, and [row, element].
template <class T>
using NamedArrays =
    std::vector<std::tuple<size_t, std::string, nb::ndarray<T, nb::ndim<2>, nb::device::cpu>>>;

template <class T>
std::vector<Binding> bindings(const NamedArrays<T>& arrays) {
  std::vector<Binding> found;
  for (const auto& [share, name, array] : arrays) {
    require(array.size() == 0 || array.shape(1) == 1 || array.stride(1) == 1, "an array's rows have gaps");
    found.push_back(
        {share, name, {const_cast<float*>(array.data()), array.stride(0)}, array.shape(0), array.shape(1)});
  }
  return found;
}

// `shortlists` are by the index among `outputs`.
void run(Program& program, const std::vector<Share>& batch, const NamedArrays<const float>& inputs,
         const NamedArrays<float>& outputs, const std::map<size_t, Array<const bool, 1>>& shortlists) {
  std::vector<Binding> bound = bindings(outputs);
  for (const auto& [output, flags] : shortlists) {
    require(output < bound.size(), "a shortlist belongs to no output");
    bound[output].shortlist.emplace(flags.data(), flags.size());
  }
  const WithoutGil released;
  program.run(batch, bindings(inputs), bound);
}

float top(const Machine& machine, Array<const float, 1> logits, Array<int32_t, 1> ids, Array<float, 1> best) {
  const int size = checked_size(logits.size(), "there are no logits, or too many");
  require(ids.size() > 0 && ids.size() <= logits.size() && best.size() == ids.size(), "k is out of range");
  find_top(logits.data(), size, ids.size(), ids.data(), best.data());
  return best(0) + numerics::log(machine.kernels.total_of_exponentials(logits.data(), size, best(0)));
}

using Exported = Array<const uint8_t, 1>;

std::span<const char> bytes_of(const Exported& array) {
  return {reinterpret_cast<const char*>(array.data()), array.size()};
}

template <class Fill>
nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> filled(size_t bytes, Fill fill) {
  char* memory = new char[bytes];
  const nb::capsule owner(memory, [](void* held) noexcept { delete[] static_cast<char*>(held); });
  {
    const WithoutGil released;
    fill(memory);
  }
  return {memory, {bytes}, owner};
}

}  // namespace

NB_MODULE(_native, module) {
  using Released = nb::call_guard<WithoutGil>;
  nb::set_leak_warnings(false);

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : instruction_sets()) names.push_back(kernels->name);
    return names;
  });

  module.def(
      "block_sizes",
      [] {
        std::map<std::string, std::tuple<int, int>> sizes;
        for (int i = 0; i < kFormats; ++i) {
          const auto [weights, bytes] = block_size(Format(i));
          sizes[format_name(Format(i))] = {weights, bytes};
        }
        return sizes;
      },
      "Each format's weights and bytes in a block.");

  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const std::string&, int, bool, bool>(), "instruction_set"_a, "threads"_a,
           "striped"_a = prefers_stripes(), "packed"_a = prefers_packing())
      .def_prop_ro("instruction_set", [](const Machine& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Machine& self) { return self.pool.threads(); })
      .def("borrow_openmp", &borrow_openmp, "gomp_parallel"_a, "team"_a)
      .def("top", &top, "logits"_a, "ids"_a.noconvert(), "best"_a.noconvert());

  nb::class_<Matrix>(module, "Matrix", nb::is_weak_referenceable())
      .def("__init__", &make_matrix, "machine"_a, "rows"_a, "stored_as"_a, "packed_as"_a,
           "grid"_a = std::vector<uint32_t>())
      .def("multiply", &multiply, "x"_a, "out"_a.noconvert(),
           "Rows are padded to whole groups, those of `x` with zeros.")
      .def("read_outputs", &read_outputs, "ids"_a, "out"_a.noconvert());

  nb::class_<KVCache>(module, "KVCache")
      .def_prop_ro("length", &KVCache::length)
      .def_prop_ro("unencoded", [](const KVCache&) { return 0; })  // an encoder has KV caches of its own
      .def("keep", &KVCache::keep, Released())
      .def("reach", &KVCache::reach, Released())
      .def("fork", &KVCache::fork, Released())
      .def("close", &KVCache::close, Released())
      .def("export_slots",
           [](const KVCache& self, int first, int end) {
             return filled(self.slots_bytes(first, end),
                           [&](char* out) { self.export_slots(first, end, out); });
           })
      .def("export_state",
           [](const KVCache& self) {
             return filled(self.state_bytes(), [&](char* out) { self.export_state(out); });
           })
      .def("blank", &KVCache::blank, Released())
      .def(
          "import_slots",
          [](KVCache& self, int first, int end, const Exported& exported) {
            self.import_slots(first, end, bytes_of(exported));
          },
          Released())
      .def(
          "import_state",
          [](KVCache& self, const Exported& exported) { self.import_state(bytes_of(exported)); }, Released());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Machine>, int, const Program*>(), "machine"_a, "context_length"_a,
           "source"_a.none() = nb::none())
      .def("append", &append_operation)
      .def("output_width", &Program::output_width)
      .def("cache_bytes", &Program::cache_bytes)
      .def("read_weights", &Program::read_weights, Released())
      .def("open", &Program::open)
      .def("run", &run, "batch"_a, "inputs"_a, "outputs"_a.noconvert(),
           "shortlists"_a.noconvert() = nb::dict());
}
