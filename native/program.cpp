#include "program.h"

#include <algorithm>

#include "check.h"

namespace forerun {

Program::Program(std::shared_ptr<Machine> machine, int context_length)
    : machine_(std::move(machine)),
      kernels_(machine_->kernels),
      shape_(std::make_shared<CacheShape>(
          CacheShape{checked_size(context_length, "the context is out of range")})) {}

std::vector<const float*> Program::Buffer::rows(int count) const {
  std::vector<const float*> found(count);
  for (int row = 0; row < count; ++row) found[row] = view()[row];
  return found;
}

Program::Buffer& Program::read(Name name) {
  const auto found = buffers_.find(name);
  require(found != buffers_.end(), "an operation reads a buffer that none has written");
  return found->second;
}

Program::Buffer& Program::write(Name name, int width, int copies) {
  Buffer& buffer =
      buffers_.try_emplace(name, Buffer{checked_size(width, "a width is out of range"), narrowed_, copies})
          .first->second;
  require(buffer.width == width && buffer.copies == copies, "an operation changes a buffer's width");
  last_written_ = &buffer;
  return buffer;
}

CacheShape& Program::grow_shape() {
  require(!narrowed_, "every row must be remembered");
  return *(shape_ = std::make_shared<CacheShape>(*shape_));
}

size_t Program::read_weights() const {
  const auto lock = machine_->use();
  size_t bytes = 0;
  for (const auto& matrix : matrices_) bytes += matrix->read();
  return bytes;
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
    const size_t rows = buffer.copies * (buffer.narrow ? wanted_ : rows_.size());
    buffer.memory.reserve(rows * buffer.view().stride * sizeof(float));
    // A row of an earlier pass may have left NaN in the padding.
    for (size_t row = 0; row < rows; ++row)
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
    require(cache && cache->machine == machine_ && *cache->shape == *shape_,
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
