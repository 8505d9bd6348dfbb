// Linear layers on a few rows. Each weight is read once, where it lies, at the speed of memory.
#pragma once

#include "streams.h"

namespace attnfuse {

// Lines of a weight that are read together, each in a stream of its own. With GROUP rows of the
// input, their sums fill the registers.
constexpr int LINES = PANEL == 4 ? 4 : 3;

// One layer: result[row][output] = sum of input[row][i] * weight[output][i], plus bias[output].
template <class T>
struct Layer {
  const T *weight, *bias;
  T* result;
  i64 outputs;
  i64 stride;  // from one line of the weight to the next
};

// Layers that share their input. All their weights have the same orientation.
template <class T>
struct Layers : Arguments {
  i64 rows() const { return numbers[0]; }
  i64 inputs() const { return numbers[1]; }
  const T* input(i64 row) const { return tensor<T>(0) + row * numbers[2]; }
  bool has_a_line_for_each_input() const { return numbers[3]; }
  i64 count() const { return numbers[4]; }
  Layer<T> operator[](int n) const {
    return {tensor<T>(1 + 3 * n), tensor<T>(2 + 3 * n), tensor<T>(3 + 3 * n), numbers[5 + 2 * n],
            numbers[6 + 2 * n]};
  }
};

// For a weight with a line for each output, as nn.Linear has. A sum's bits depend on neither the
// other rows nor the threads.
template <class T>
class ByOutputs {
  using S = Step<T>;
  const Layers<T>& layers;
  const i64 steps;       // in a line
  Buffer<float> staged;  // [group][step][row of the group][part]

  float* group_at(i64 first_row) const { return &staged[first_row * steps * S::PARTS * W]; }

  void stage() {
    for (i64 row = 0; row < layers.rows(); row++) {
      const i64 first = row / GROUP * GROUP, size = min(layers.rows() - first, i64(GROUP));
      for (i64 step = 0; step < steps; step++) {
        const Padded<T> x(layers.input(row) + step * S::SIZE, layers.inputs() - step * S::SIZE);
        float* to = group_at(first) + (step * size + row - first) * S::PARTS * W;
        each<S::PARTS>([&](auto part) { at(to + part.value * W) = S::read(part, x.elements); });
      }
    }
  }

  template <int M>
  INLINE static void add_step(vf (&sums)[M][LINES], const T* const (&lines)[LINES], i64 first,
                              const float* input) {
    each<S::PARTS>([&](auto part) INLINED {
      vf weights[LINES];
      UNROLL
      for (int n = 0; n < LINES; n++) weights[n] = S::read(part, lines[n] + first);
      UNROLL
      for (int m = 0; m < M; m++) {
        const vf x = in_register(at(input + (m * S::PARTS + part.value) * W));
        UNROLL
        for (int n = 0; n < LINES; n++) add_product<S::PAIRED>(sums[m][n], weights[n], x);
      }
      forget_loads();
    });
  }

  // Each group of rows passes over the same lines, and sends for its share of what follows them.
  template <int M>
  OUTLINE void multiply(const Layer<T>& layer, const i64 (&outputs)[LINES], int first_row) const {
    constexpr int TURN = max(int(LINE / sizeof(T) / S::SIZE), 1);  // steps to a prefetch
    constexpr int BYTES = TURN * S::SIZE * sizeof(T);
    const i64 inputs = layers.inputs(), length = inputs * sizeof(T);
    const i64 groups = ceil_div(layers.rows(), GROUP), pace = BYTES / groups;
    i64 ahead = groups == 1 ? AHEAD : max(length, AHEAD) + first_row / GROUP * length / groups;
    const T* lines[LINES];
    vf sums[M][LINES];
    UNROLL
    for (int n = 0; n < LINES; n++) {
      lines[n] = layer.weight + outputs[n] * layer.stride;
      UNROLL
      for (int m = 0; m < M; m++) sums[m][n] = vf{};
    }
    const float* input = group_at(first_row);
    i64 first = 0;
    ROLLED
    for (; first + TURN * S::SIZE <= inputs; first += TURN * S::SIZE, ahead += pace) {
      UNROLL
      for (int n = 0; n < LINES; n++) send_for<BYTES>(uintptr_t(lines[n]) + ahead);
      UNROLL
      for (int step = 0; step < TURN; step++, input += M * S::PARTS * W)
        add_step<M>(sums, lines, first + step * S::SIZE, input);
    }
    for (; first < inputs; first += S::SIZE, input += M * S::PARTS * W) {
      Padded<T> rest[LINES];
      const T* ends[LINES];
      UNROLL
      for (int n = 0; n < LINES; n++)
        rest[n] = {lines[n] + first, inputs - first}, ends[n] = rest[n].elements;
      add_step<M>(sums, ends, 0, input);
    }
    vf bias{};
    if (layer.bias)
      for (int n = 0; n < LINES; n++) bias[n] = element(layer.bias + outputs[n]);
    UNROLL
    for (int m = 0; m < M; m++) {
      const vf four[] = {sums[m][0], sums[m][1], sums[m][2], LINES > 3 ? sums[m][LINES - 1] : vf{}};
      const auto totals = narrow<T>(sum_of_lanes<W / 2, 4>(fold<1, 4>(four)) + bias).words;
      T* result = layer.result + (first_row + m) * layer.outputs;
      UNROLL
      for (int n = 0; n < LINES; n++) result[outputs[n]] = bits<T>(totals[n]);
    }
  }

  void multiply(const Layer<T>& layer, i64 first, i64 stop) const {
    const i64 length = ceil_div(stop - first, LINES);
    for (i64 line = 0; line < length; line++) {
      i64 outputs[LINES];  // the last stream may be shorter, and then repeats its last line
      for (int n = 0; n < LINES; n++) outputs[n] = min(first + n * length + line, stop - 1);
      each_group(layers.rows(), [&](auto m, int row) { multiply<m.value>(layer, outputs, row); });
    }
  }

 public:
  explicit ByOutputs(const Layers<T>& layers)
      : layers(layers),
        steps(ceil_div(layers.inputs(), S::SIZE)),
        staged(layers.rows() * steps * S::PARTS * W) {}

  i64 run(Threads threads) {
    if (!staged) return OUT_OF_MEMORY;
    stage();
    i64 total = 0;
    for (int n = 0; n < layers.count(); n++) total += layers[n].outputs;
    // A stream takes a while to reach its speed, so an item has megabytes if it can.
    const i64 megabytes = total * layers.inputs() * sizeof(T) >> 20;
    const i64 items = threads.count * clamp(megabytes / threads.count / 2, 1, 8);
    threads.share(items, [&](i64 item, i64) {
      i64 first = total * item / items, stop = total * (item + 1) / items;
      for (int n = 0; n < layers.count(); n++) {
        const Layer<T> layer = layers[n];
        multiply(layer, max(first, i64(0)), min(stop, layer.outputs));
        first -= layer.outputs, stop -= layer.outputs;
      }
    });
    return DONE;
  }
};

// For a weight with a line for each input, as GPT-2's Conv1D has. Each thread sums over its own
// lines, and those sums are then added in order.
template <class T>
class ByInputs {
  using S = Step<T, false>;
  static constexpr int FEW_ROWS = 16;  // as in linear.py
  const Layers<T>& layers;
  const Layer<T> layer;
  const i64 pieces, width;
  Buffer<float> sums;  // [piece][row][output], with each step's outputs in the order of its parts

  // Adds the first N of these lines.
  template <int N>
  OUTLINE void add(float* to, const i64* inputs) const {
    const i64 rows = layers.rows(), outputs = layer.outputs;
    const T* lines[N];
    float factors[FEW_ROWS][N];
    for (int n = 0; n < N; n++) {
      lines[n] = layer.weight + inputs[n] * layer.stride;
      for (int m = 0; m < rows; m++) factors[m][n] = element(layers.input(m) + inputs[n]);
    }
    auto add_step = [&](i64 first, auto source) INLINED {
      vf weights[N][2];
      UNROLL
      for (int n = 0; n < N; n++) {
        const T* step = source(n);
        weights[n][0] = S::read(Nth<0>{}, step), weights[n][1] = S::read(Nth<1>{}, step);
      }
      float* sum = to + first;
      for (int m = 0; m < rows; m++, sum += width) {
        vf low = at(sum), high = at(sum + W);
        UNROLL
        for (int n = 0; n < N; n++) {
          const vf factor = splat(factors[m][n]);
          low = fma(factor, weights[n][0], low), high = fma(factor, weights[n][1], high);
        }
        at(sum) = low, at(sum + W) = high;
      }
    };
    i64 first = 0;
    for (; first + S::SIZE <= outputs; first += S::SIZE)
      add_step(first, [&](int n) INLINED {
        send_for<S::SIZE * sizeof(T)>(uintptr_t(lines[n] + first) + AHEAD);
        return lines[n] + first;
      });
    if (Padded<T> rest; first < outputs)
      add_step(first, [&](int n) { return (rest = {lines[n] + first, outputs - first}).elements; });
  }

  void sum_piece(i64 piece) const {
    const i64 first = layers.inputs() * piece / pieces;
    const i64 stop = layers.inputs() * (piece + 1) / pieces, length = (stop - first) / STREAMS;
    float* to = &sums[piece * layers.rows() * width];
    __builtin_memset(to, 0, layers.rows() * width * sizeof(float));
    for (i64 line = first; line < first + length; line++) {
      i64 inputs[STREAMS];
      for (int n = 0; n < STREAMS; n++) inputs[n] = line + n * length;
      add<STREAMS>(to, inputs);
    }
    for (i64 line = first + STREAMS * length; line < stop; line++) add<1>(to, &line);
  }

  void write_step(i64 row, i64 first) const {
    Two total{};
    for (i64 piece = 0; piece < pieces; piece++) {
      const float* sum = &sums[(piece * layers.rows() + row) * width + first];
      total = {total.first + at(sum), total.second + at(sum + W)};
    }
    total = S::in_order(total);
    for (vf x : {total.first, total.second}) {
      const int n = lanes_left(first, layer.outputs);
      if (n <= 0) return;
      if (layer.bias) x += widen(read(layer.bias + first, n));
      write(layer.result + row * layer.outputs + first, narrow<T>(x), n);
      first += W;
    }
  }

 public:
  ByInputs(const Layers<T>& layers, int n, Threads threads)
      : layers(layers),
        layer(layers[n]),
        pieces(clamp(layers.inputs() / 64, 1, threads.count)),
        width(round_up(layer.outputs, S::SIZE)),
        sums(pieces * layers.rows() * width) {}

  i64 run(Threads threads) const {
    if (!sums) return OUT_OF_MEMORY;
    threads.share(pieces, [&](i64 piece, i64) { sum_piece(piece); });
    threads.worth(pieces * layers.rows() * width).share(layers.rows(), [&](i64 row, i64) {
      for (i64 first = 0; first < layer.outputs; first += S::SIZE) write_step(row, first);
    });
    return DONE;
  }
};

template <class T>
i64 linear(Arguments arguments, Threads threads) {
  const Layers<T> layers{arguments};
  if (!layers.has_a_line_for_each_input()) return ByOutputs<T>(layers).run(threads);
  for (int n = 0; n < layers.count(); n++)
    if (i64 code = ByInputs<T>(layers, n, threads).run(threads)) return code;
  return DONE;
}

}  // namespace attnfuse
