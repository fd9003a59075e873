// An operation is a dataclass in models/graph.py, and one FORERUN_OPERATION in the folder of operations.
#pragma once

#include <optional>
#include <variant>

#include "check.h"
#include "program.h"

// `kind` is the dataclass's name, and the parameters are its fields in their order. The body, which
// follows, appends the operation's steps to `program`.
#define FORERUN_OPERATION(kind, ...)                                                            \
  static void append_##kind(Program* program, __VA_ARGS__);                                     \
  [[maybe_unused]] static const bool k##kind##Defined = define_operation(#kind, append_##kind); \
  static void append_##kind(Program* program, __VA_ARGS__)

namespace forerun {

using Vector = std::vector<float>;
using Projection = std::tuple<std::shared_ptr<Matrix>, std::string, std::optional<Vector>, bool>;
using Field = std::variant<std::monostate, bool, double, int, std::string, Vector, std::shared_ptr<Matrix>,
                           Matrices, std::vector<Projection>>;
using Fields = std::vector<Field>;

void append_operation(Program* program, Name kind, const Fields& fields);

// Each reads a field as the type of a parameter.
void read_field(const Field& field, float& value);  // also from an integer, or a weight of one element
void read_field(const Field& field, Activation& value);
template <class T>
void read_field(const Field& field, T& value) {
  require(std::holds_alternative<T>(field), "a field of an operation has the wrong type");
  value = std::get<T>(field);
}
template <class T>
void read_field(const Field& field, std::optional<T>& value) {
  if (!std::holds_alternative<std::monostate>(field)) read_field(field, value.emplace());
}

std::map<std::string, std::function<void(Program*, const Fields&)>>& operations();

template <class... Parameters>
bool define_operation(const char* kind, void (*append)(Program*, Parameters...)) {
  operations()[kind] = [append](Program* program, const Fields& fields) {
    require(fields.size() == sizeof...(Parameters), "an operation has the wrong number of fields");
    auto call = [&, next = fields.begin()](auto... values) mutable {
      (read_field(*next++, values), ...);
      append(program, std::move(values)...);
    };
    call(std::decay_t<Parameters>{}...);
  };
  return true;
}

}  // namespace forerun
