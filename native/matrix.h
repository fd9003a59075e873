// A weight matrix, repacked for one machine's kernels, and its product with some rows.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "machine.h"

namespace forerun {

// Rows of floats, each padded with zeros to whole groups.
struct View {
  float* data;
  ptrdiff_t stride;
  float* operator[](int row) const { return data + row * stride; }
};

// Some elements of a row.
struct Range {
  int first, end;
};

class Matrix {
 public:
  Matrix(std::shared_ptr<Machine> machine, const StoredMatrix& stored, Format format,
         std::vector<uint32_t> grid);

  // One output's weights as floats: an embedding.
  void read_output(int output, float* out) const;

  // Loads every cache line of the weights and their scales, and does nothing with them. Gives their bytes.
  size_t read() const;

  struct Product {
    const Matrix* matrix;
    View out;
    bool add;
    int batch;
  };
  // `starts` cuts the rows of `x` into batches, and each product takes one of them. The matrices
  // must have one format and one number of inputs.
  static void multiply(std::span<const float* const> x, std::span<const int> starts,
                       std::span<const Product> products, Scratch& packed);
  // One product that takes only the panels with an output in `ranges`, which are in order.
  void multiply_ranges(std::span<const float* const> x, std::span<const Range> ranges, View out,
                       Scratch& packed) const;
  // One product outside a program, of any number of rows. It takes the machine.
  void multiply_rows(View x, size_t rows, View out) const;

  const std::shared_ptr<Machine> machine;
  const Format format;
  const int outputs, inputs;

 private:
  // The inputs are cut into blocks, so that many rows' share of one stays in the second-level
  // cache. Memory runs [block][panel][group], in the order of reading.
  int first_group(int block) const { return std::min(groups_, block * block_groups_); }
  int block_groups(int block) const { return first_group(block + 1) - first_group(block); }
  Panel panel(int block, int index) const;
  size_t pack_inputs(std::span<const float* const> x, std::span<const int> starts, Scratch& packed) const;
  int panels_in_task(int panels, size_t rows) const;
  StoredMatrix part(const StoredMatrix& stored, int block, int index) const;
  size_t scale_bytes(int groups) const {
    return groups * kernels_.group_scale_bytes + divide_up(groups, kSpanGroups) * kernels_.span_scale_bytes;
  }

  const FormatKernels& kernels_;
  const std::vector<uint32_t> grid_;
  int panels_, groups_, blocks_, block_groups_;
  ptrdiff_t stripe_, step_;  // as in `Panel`
  char* scales_;
  std::shared_ptr<char> memory_;
};

}  // namespace forerun
