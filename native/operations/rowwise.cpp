// The operations that see one row at a time.
#include <algorithm>

#include "check.h"
#include "program.h"

namespace forerun {

void Program::embed(std::shared_ptr<Matrix> table, bool by_position, Name out) {
  require(table && table->machine == machine_, "the table belongs to another machine");
  if (by_position)
    require(table->outputs >= shape_->context_length, "the table of positions is shorter than the context");
  else
    require(vocabulary_ == 0 || vocabulary_ == table->outputs, "the tables' vocabularies differ");
  Buffer* to = &write(out, table->inputs);
  if (!by_position) vocabulary_ = table->outputs;
  for_each_row([=, this](int row) {
    table->read_output(by_position ? rows_[row].position() : rows_[row].token, to->view()[row]);
  });
}

void Program::norm(Name x, Vector gain, float epsilon, bool centered, Name out) {
  Buffer* from = &read(x);
  const int size = gain.size();
  require(size > 0 && from->width % size == 0, "the gain has the wrong size");
  Buffer* to = &write(out, from->width);
  for_each_row([=, this](int row) {
    for (int first = 0; first < from->width; first += size)
      kernels_.norm(from->view()[row] + first, gain.data(), size, epsilon, centered, to->view()[row] + first);
  });
}

void Program::add_bias(Name x, Vector bias) {
  Buffer* to = &read(x);
  require(bias.size() == size_t(to->width), "the bias has the wrong size");
  for_each_row([=](int row) {
    std::transform(bias.begin(), bias.end(), to->view()[row], to->view()[row], std::plus());
  });
}

void Program::scale(Name x, float factor) {
  Buffer* to = &read(x);
  for_each_row([=](int row) {
    for (float& value : std::span(to->view()[row], to->width)) value *= factor;
  });
}

void Program::add(Name x, const std::optional<std::string>& times, Name to) {
  Buffer *from = &read(x), *sum = &read(to), *factors = times ? &read(*times) : nullptr;
  require(from->width == sum->width && (!factors || factors->width == 1), "the terms of a sum do not fit");
  for_each_row([=](int row) {
    const float factor = factors ? *factors->view()[row] : 1;
    std::transform(from->view()[row], from->view()[row] + from->width, sum->view()[row], sum->view()[row],
                   [=](float term, float before) { return before + term * factor; });
  });
}

void Program::slice(Name x, int first, int width, Name out) {
  Buffer* from = &read(x);
  require(first >= 0 && width <= from->width - first && x != out, "the slice does not fit its input");
  Buffer* to = &write(out, width);
  for_each_row([=](int row) { std::copy_n(from->view()[row] + first, width, to->view()[row]); });
}

void Program::activate(Activation function, Name x, const std::optional<std::string>& times, Name out) {
  Buffer *from = &read(x), *factors = times ? &read(*times) : nullptr;
  require(!factors || factors->width == from->width, "the gate does not fit its input");
  Buffer* to = &write(out, from->width);
  for_each_row([=, this](int row) {
    kernels_.activate(function, from->view()[row], factors ? factors->view()[row] : nullptr, from->width,
                      to->view()[row]);
  });
}

void Program::narrow() {
  narrowed_ = true;
  steps_.push_back([this] { rows_.resize(wanted_); });
}

}  // namespace forerun
