// The small operators between a step's products: arithmetic, activations and norms along a row.
//
// Types and strides are read at run time, so one binary serves every model. As in PyTorch, an
// operator computes in float32 and rounds its result once.
#pragma once

#include "launch.h"

namespace attnfuse {

constexpr int DIMS = 4;  // as in pointwise.py, like the two lists below
enum Operator {
  COPY, ADD, SUB, MUL, DIV, NEG, SQUARE, CUBE, RSQRT, TANH, SIGMOID, SILU, GELU_TANH, RELU,
  SUM, MEAN, LAYER_NORM
};
enum Type { F32, BF16, F16 };

// One operand's elements along the last dimension.
struct Line {
  char* start;
  i64 type, stride;

  template <class T>
  INLINE vf load_as(i64 j, int n) const {
    const T* p = reinterpret_cast<const T*>(start) + j * stride;
    if (stride == 1) return widen(read(p, n));
    if (stride == 0) return splat(element(p));
    Raw<T> x{};
    ROLLED
    for (int lane = 0; lane < n; lane++) x.words[lane] = bits<Unsigned<sizeof(T)>>(p[lane * stride]);
    return widen(x);
  }
  OUTLINE vf load(i64 j, int n) const {
    return type == F32 ? load_as<f32>(j, n) : type == BF16 ? load_as<bf16>(j, n) : load_as<f16>(j, n);
  }

  template <class T>
  INLINE void store_as(i64 j, vf x, int n) const {
    T* p = reinterpret_cast<T*>(start) + j * stride;
    const Raw<T> rounded = narrow<T>(x);
    if (stride == 1) return write(p, rounded, n);
    ROLLED
    for (int lane = 0; lane < n; lane++) p[lane * stride] = bits<T>(rounded.words[lane]);
  }
  OUTLINE void store(i64 j, vf x, int n) const {
    type == F32 ? store_as<f32>(j, x, n) : type == BF16 ? store_as<bf16>(j, x, n) : store_as<f16>(j, x, n);
  }
};

// The result is operand 0.
struct Pointwise : Arguments {
  i64 op() const { return numbers[0]; }
  float epsilon() const { return real(1); }
  i64 operands() const { return numbers[2]; }
  i64 size(int dim) const { return numbers[3 + dim]; }
  i64 length() const { return size(DIMS - 1); }

  Line line(int operand, const i64 (&row)[DIMS - 1]) const {
    const i64* layout = numbers + 3 + DIMS + operand * (1 + DIMS);  // the type, then the strides
    i64 offset = 0;
    for (int dim = 0; dim < DIMS - 1; dim++) offset += row[dim] * layout[1 + dim];
    return {tensor<char>(operand) + offset * (layout[0] == F32 ? 4 : 2), layout[0], layout[DIMS]};
  }

  INLINE vf apply(vf x, vf y) const {
    switch (op()) {
      case ADD: return x + y;
      case SUB: return x - y;
      case MUL: return x * y;
      case DIV: return x / y;
      case NEG: return -x;
      case SQUARE: return x * x;
      case CUBE: return x * x * x;
      case RSQRT: return 1.0f / sqrt(x);
      case TANH: return tanh(x);
      case SIGMOID: return 1.0f / (1.0f + exp(-x));
      case SILU: return x / (1.0f + exp(-x));
      case GELU_TANH: return 0.5f * x * (1.0f + tanh(0.797884561f * (x + 0.044715f * x * x * x)));
      case RELU: return max(x, vf{});
      default: return x;
    }
  }

  // Of x - centre, or of its square. Short runs are summed first, which keeps the error small.
  OUTLINE float sum(const Line& x, float centre, bool squares) const {
    vf total{}, run{};
    for (i64 j = 0; j < length(); j += W) {
      const int n = lanes_left(j, length());
      const vf term = first_lanes(n) ? x.load(j, n) - centre : vf{};
      run += squares ? term * term : term;
      if (j / W % 16 == 15) total += run, run = vf{};
    }
    return sum_of_lanes(total + run);
  }

  void run(const i64 (&row)[DIMS - 1]) const {
    const Line out = line(0, row), x = line(1, row), y = operands() > 2 ? line(2, row) : x;
    if (op() == SUM || op() == MEAN)
      return out.store(0, splat(sum(x, 0, false) / (op() == MEAN ? length() : 1)), 1);
    if (op() == LAYER_NORM) {
      const float mean = sum(x, 0, false) / length();
      const float scale = 1 / sqrt(sum(x, mean, true) / length() + epsilon());
      const Line bias = line(3, row);
      for (i64 j = 0; j < length(); j += W) {
        const int n = lanes_left(j, length());
        out.store(j, (x.load(j, n) - mean) * scale * y.load(j, n) + bias.load(j, n), n);
      }
      return;
    }
    for (i64 j = 0; j < length(); j += W) {
      const int n = lanes_left(j, length());
      out.store(j, apply(x.load(j, n), operands() > 2 ? y.load(j, n) : vf{}), n);
    }
  }
};

template <class = void>
i64 pointwise(Arguments arguments, Threads threads) {
  const Pointwise p{arguments};
  const i64 rows = p.size(0) * p.size(1) * p.size(2);
  threads = threads.worth(4.0 * rows * p.length());
  threads.share(threads.count, [&](i64 item, i64) {
    i64 flat = rows * item / threads.count;
    i64 row[] = {flat / p.size(2) / p.size(1), flat / p.size(2) % p.size(1), flat % p.size(2)};
    for (const i64 stop = rows * (item + 1) / threads.count; flat < stop; flat++) {
      p.run(row);
      for (int dim = DIMS - 2; ++row[dim] == p.size(dim) && dim > 0; dim--) row[dim] = 0;
    }
  });
  return DONE;
}

}  // namespace attnfuse
