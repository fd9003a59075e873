// The only file that knows Python. engines/cpu/_native.pyi gives these names their types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "blocks.h"
#include "check.h"
#include "numerics.h"
#include "program.h"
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

void make_matrix(Matrix* self, std::shared_ptr<Machine> machine, Array<const uint8_t, 2> bytes, Format stored,
                 Format format) {
  const BlockSize size = block_size(stored);
  require(bytes.shape(1) % size.bytes == 0, "the source's rows hold no whole number of floats or blocks");
  const Source source{
      reinterpret_cast<const char*>(bytes.data()), stored, bytes.shape(1),
      checked_size(bytes.shape(0), "a matrix has no outputs, or too many"),
      checked_size(bytes.shape(1) / size.bytes * size.weights, "a matrix has no inputs, or too many")};
  const WithoutGil released;
  new (self) Matrix(machine, source, format);
}

float top(const Machine& machine, Array<const float, 1> logits, Array<int32_t, 1> ids, Array<float, 1> best) {
  const int size = checked_size(logits.size(), "there are no logits, or too many");
  require(ids.size() > 0 && ids.size() <= logits.size() && best.size() == ids.size(), "k is out of range");
  find_top(logits.data(), size, ids.size(), ids.data(), best.data());
  return best(0) + numerics::log(machine.kernels.total_of_exponentials(logits.data(), size, best(0)));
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

  nb::enum_<Format>(module, "Format")
      .value("F32", Format::f32)
      .value("F16", Format::f16)
      .value("BF16", Format::bf16)
      .value("Q8_0", Format::q8_0)
      .value("Q4_0", Format::q4_0)
      .value("Q4_1", Format::q4_1)
      .value("Q5_0", Format::q5_0)
      .value("Q5_1", Format::q5_1)
      .value("Q4_K", Format::q4_k)
      .value("Q5_K", Format::q5_k)
      .value("Q6_K", Format::q6_k)
      .value("IQ4_NL", Format::iq4_nl)
      .value("IQ4_XS", Format::iq4_xs);

  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::silu)
      .value("GELU", Activation::gelu)
      .value("SIGMOID", Activation::sigmoid)
      .value("TANH", Activation::tanh);

  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const std::string&, int, bool, bool>(), "instruction_set"_a, "threads"_a,
           "striped"_a = prefers_stripes(), "packed"_a = prefers_packing())
      .def_prop_ro("instruction_set", [](const Machine& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Machine& self) { return self.pool.threads(); })
      .def("top", &top, "logits"_a, "ids"_a.noconvert(), "best"_a.noconvert());

  nb::class_<Matrix>(module, "Matrix", nb::is_weak_referenceable()).def("__init__", &make_matrix);

  nb::class_<Cache>(module, "Cache")
      .def_prop_ro("length", &Cache::length)
      .def("keep", &Cache::keep, Released())
      .def("reach", &Cache::reach, Released())
      .def("fork", &Cache::fork, Released())
      .def("close", &Cache::close, Released());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Machine>, int>())
      .def("embed", &Program::embed)
      .def("norm", &Program::norm)
      .def("add_bias", &Program::add_bias)
      .def("scale", &Program::scale)
      .def("add", &Program::add, "x"_a, "times"_a.none(), "to"_a)
      .def("slice", &Program::slice)
      .def("activate", &Program::activate, "function"_a, "x"_a, "times"_a.none(), "out"_a)
      .def("narrow", &Program::narrow)
      .def("linear", &Program::linear)
      .def("experts", &Program::experts)
      .def("angles", &Program::angles)
      .def("rotate", &Program::rotate)
      .def("remember", &Program::remember, "layer"_a, "keys"_a, "values"_a, "head_size"_a, "window"_a.none())
      .def("attend", &Program::attend)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule)
      .def("cache_bytes", &Program::cache_bytes)
      .def("read_weights", &Program::read_weights, Released())
      .def("open", &Program::open)
      .def(
          "run",
          [](Program& self, const std::vector<Rows>& batch, Array<float, 2> logits) {
            const WithoutGil released;
            self.run(batch, logits.data(), logits.shape(0), logits.shape(1));
          },
          "batch"_a, "logits"_a.noconvert());
}
