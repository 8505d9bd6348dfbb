// Products of small matrices in scratch memory, with the accumulators in registers.
#pragma once

#include "integers.h"

namespace attnfuse {

constexpr int BAND = 6;  // rows of accumulators

struct Range {
  int first, stop;
};

struct Matrix {
  float* data;
  int stride;
  const int* picked = nullptr;  // row i is then row picked[i] of the data

  INLINE float* row(int i) const { return data + (picked ? picked[i] : i) * stride; }
};

enum Form {
  PLAIN,
  PAIRED,      // each float of a and b is two bf16 numbers, neighbours along the depth
  TRANSPOSED,  // a is read transposed, and b's rows are picked
};

// A product calls its `meanwhile` this many steps apart, until that returns false.
constexpr int STRIDE = 16;

// The order of each sum is the same for every M and N, so a row's bits depend on that row alone.
template <Form F, int M, int N, class Meanwhile = std::nullptr_t>
INLINE void multiply_inline(const Matrix& a, const Matrix& b, const Matrix& c, int row, int column,
                            Range depth, bool add, Meanwhile meanwhile = nullptr) {
  const float* left[M];
  vf sums[M][N];
  UNROLL
  for (int m = 0; m < M; m++) {
    left[m] = F == TRANSPOSED ? a.data + row + m : a.row(row + m);
    UNROLL
    for (int n = 0; n < N; n++) sums[m][n] = vf{};
  }
  const float* panel = b.data + column;
  i64 a_step = F == TRANSPOSED ? a.stride : 1, b_step = b.stride, k = depth.first;
  do {
    i64 stop = depth.stop;
    if constexpr (!std::is_null_pointer_v<Meanwhile>)
      if (meanwhile()) stop = min(stop, k + STRIDE);
    do {
      const float* line = panel + (F == TRANSPOSED ? b.picked[k] : k) * b_step;
      vf right[N];
      UNROLL
      for (int n = 0; n < N; n++) right[n] = at(line + n * W);
      UNROLL
      for (int m = 0; m < M; m++) {
        vf x = splat(left[m][k * a_step]);
        UNROLL
        for (int n = 0; n < N; n++) add_product<F == PAIRED>(sums[m][n], x, right[n]);
      }
    } while (++k < stop);
  } while (k < depth.stop);
  UNROLL
  for (int m = 0; m < M; m++) {
    float* result = c.row(row + m) + column;
    if (add) {
      UNROLL
      for (int n = 0; n < N; n++) sums[m][n] += at(result + n * W);
    }
    UNROLL
    for (int n = 0; n < N; n++) at(result + n * W) = sums[m][n];
  }
}

template <Form F, int M, int N>
OUTLINE void multiply_block(const Matrix& a, const Matrix& b, const Matrix& c, int row, int column,
                            Range depth, bool add) {
  multiply_inline<F, M, N>(a, b, c, row, column, depth, add);
}

template <Form F, int N>
INLINE void multiply_panel(const Matrix& a, const Matrix& b, const Matrix& c, Range rows,
                           int column, Range depth, bool add) {
  int row = rows.first;
  for (; row + BAND <= rows.stop; row += BAND)
    multiply_block<F, BAND, N>(a, b, c, row, column, depth, add);
  for (; row + 2 <= rows.stop; row += 2) multiply_block<F, 2, N>(a, b, c, row, column, depth, add);
  if (row < rows.stop) multiply_block<F, 1, N>(a, b, c, row, column, depth, add);
}

// c = a b, or c += a b, over a depth that is not empty. The columns grow to whole vectors.
template <Form F>
OUTLINE void multiply(const Matrix& a, const Matrix& b, const Matrix& c, Range rows, Range columns,
                      Range depth, bool add) {
  int column = columns.first / W * W;
  for (; columns.stop - column > (PANEL - 1) * W; column += PANEL * W)
    multiply_panel<F, PANEL>(a, b, c, rows, column, depth, add);
  if constexpr (PANEL > 2)
    for (; columns.stop - column > W; column += 2 * W)
      multiply_panel<F, 2>(a, b, c, rows, column, depth, add);
  if (column < columns.stop) multiply_panel<F, 1>(a, b, c, rows, column, depth, add);
}

// The same for at most one band. Whole blocks are done in the caller, who knows the strides.
template <Form F, class Meanwhile>
INLINE void multiply_band(Matrix a, Matrix b, Matrix c, Range rows, Range columns, Range depth,
                          bool add, Meanwhile meanwhile) {
  if (rows.stop - rows.first == BAND) {
    ROLLED
    for (columns.first &= -W; columns.stop - columns.first > (PANEL - 1) * W;
         columns.first += PANEL * W)
      multiply_inline<F, BAND, PANEL>(a, b, c, rows.first, columns.first, depth, add, meanwhile);
  }
  if (__builtin_expect(columns.first < columns.stop, 0))
    multiply<F>(Matrix(a), Matrix(b), Matrix(c), rows, columns, depth, add);
}

}  // namespace attnfuse
