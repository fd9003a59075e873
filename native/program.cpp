#include "program.h"

#include <algorithm>

#include "check.h"

namespace forerun {

Program::Program(std::shared_ptr<Machine> machine, int layers, int heads, int head_size, int context_length)
    : machine_(std::move(machine)),
      kernels_(machine_->kernels),
      shape_{layers, heads, head_size, context_length} {
  for (int size : {layers, heads, head_size}) checked_size(size, "a cache's size is out of range");
  checked_size(1LL * layers * heads, "a cache has too many heads");
  checked_size(1LL * heads * head_size, "a cache's heads are too wide");
  require(context_length > 0, "the context must hold a token");
}

Program::Buffer& Program::read(Name name) {
  const auto found = buffers_.find(name);
  require(found != buffers_.end(), "an operation reads a buffer that none has written");
  return found->second;
}

Program::Buffer& Program::write(Name name, int width) {
  Buffer& buffer =
      buffers_.try_emplace(name, Buffer{checked_size(width, "a width is out of range"), narrowed_})
          .first->second;
  require(buffer.width == width, "an operation changes a buffer's width");
  last_written_ = &buffer;
  return buffer;
}

void Program::read_weights() const {
  const auto lock = machine_->use();
  for (const auto& matrix : matrices_) matrix->read();
}

void Program::arrange(const std::vector<Rows>& batch) {
  std::vector<Row> others;
  rows_.clear();
  for (const auto& [cache, tokens, parents, wanted] : batch) {
    const int before = cache->parents().size(), count = tokens.size();
    cache->extend(parents);
    for (int i = 0; i < count; ++i)
      (i < count - wanted ? others : rows_).push_back({cache, tokens[i], before + i});
  }
  wanted_ = rows_.size();
  rows_.insert(rows_.end(), others.begin(), others.end());
}

void Program::execute() {
  for (auto& [name, buffer] : buffers_) {
    const int rows = buffer.narrow ? wanted_ : rows_.size();
    buffer.memory.reserve(rows * buffer.view().stride * sizeof(float));
    // A row of an earlier pass may have left NaN in the padding.
    for (int row = 0; row < rows; ++row)
      std::fill(buffer.view()[row] + buffer.width, buffer.view()[row] + round_up(buffer.width, kGroup), 0.f);
  }
  for (const auto& step : steps_)
    if (!rows_.empty()) step();
}

void Program::run(const std::vector<Rows>& batch, float* logits, size_t rows, size_t width) {
  const auto lock = machine_->use();
  std::map<Cache*, size_t> before;
  size_t total = 0;
  for (const auto& [cache, tokens, parents, wanted] : batch) {
    require(cache && cache->machine == machine_ && cache->shape == shape_,
            "the cache belongs to another model");
    require(before.emplace(cache, cache->parents().size()).second, "a cache comes twice in one pass");
    require(tokens.size() == parents.size(), "each row needs a token and a parent");
    require(wanted >= 0 && size_t(wanted) <= tokens.size(), "more rows are wanted than there are");
    for (int token : tokens) require(token >= 0 && token < vocabulary_, "a token id is out of range");
    total += wanted;
  }
  require(last_written_ && rows == total && width == size_t(last_written_->width),
          "the logits have the wrong shape");
  try {
    arrange(batch);
    execute();
  } catch (...) {
    for (const auto& [cache, count] : before) cache->shorten(count);
    throw;
  }
  machine_->pool.each(
      rows, [&](int row, int) { std::copy_n(last_written_->view()[row], width, logits + row * width); });
}

}  // namespace forerun
