// Tensor cores: matrices spread over a warp's registers, and their products.
#pragma once

#include "../instruction.h"

namespace simulator {

// A matrix of 8 x 8 halves. Four threads hold a row, each with two neighbours in a register.
struct Fragment {
  u16 cells[8][8];

  u16& cell(Thread t, int n, bool transposed) {
    int row = t.lane / 4, column = t.lane % 4 * 2 + n;
    return transposed ? cells[column][row] : cells[row][column];
  }
  void take(Threads threads, Register r, bool transposed) {
    for (Thread t : threads) cell(t, 0, transposed) = t[r], cell(t, 1, transposed) = t[r] >> 16;
  }
  void give(Threads threads, Register r, bool transposed) {
    for (Thread t : threads) t[r] = cell(t, 0, transposed) | u32(cell(t, 1, transposed)) << 16;
  }
};

inline void require_fragments(Instruction& instruction) {
  if (!instruction.has("m8n8") || instruction.type().bits != 16) throw Lacking("this shape");
}

// `ldmatrix` and `stmatrix`. Each thread gives the address of one row.
inline Action transfer_matrices(Instruction& instruction) {
  require_fragments(instruction);
  if (!instruction.is_in_shared_memory()) throw Lacking("matrices at generic addresses");
  bool stores = instruction.opcode == "stmatrix", transposed = instruction.has("trans");
  Address address = instruction.operands.at(!stores);
  return [=, registers = instruction.operands.at(stores).registers](Threads threads) {
    u32 rows[WARP_SIZE] = {};
    for (Thread t : threads) rows[t.lane] = address.in(t);
    for (size_t n = 0; n < registers.size(); n++) {
      Fragment fragment;
      if (stores) {
        fragment.take(threads, registers[n], transposed);
        for (int r = 0; r < 8; r++)
          shared_memory.write(rows[n * 8 + r], fragment.cells[r], 16, threads.warp.id);
      } else {
        for (int r = 0; r < 8; r++)
          std::memcpy(fragment.cells[r], shared_memory.read(rows[n * 8 + r], 16, threads.warp.id),
                      16);
        fragment.give(threads, registers[n], transposed);
      }
    }
  };
}

inline Action transpose_matrix(Instruction& instruction) {
  require_fragments(instruction);
  return [to = instruction[0], from = instruction[1],
          transposed = instruction.has("trans")](Threads threads) {
    Fragment fragment;
    fragment.take(threads, from, false);
    fragment.give(threads, to, transposed);
  };
}

// One warp's share of a product: left[16, depth] times right[columns, depth], transposed.
class MatrixProduct {
 public:
  explicit MatrixProduct(Instruction& instruction) : type_(instruction.types.at(1)) {
    std::string shape = instruction.which({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"}) +
                        instruction.starting_with("m64n");
    bool is_known = std::sscanf(shape.c_str(), "m%*dn%dk%d", &columns_, &depth_) == 2;
    bool is_mixed = instruction.types.at(2).kind != type_.kind;
    if (!is_known || is_mixed || instruction.type().kind != Kind::F32 || !type_.is_float())
      throw Lacking("this product");
  }

  void left_from_registers(Threads threads, const std::vector<Register>& registers) const {
    for (Thread t : threads) {
      for (size_t r = 0; r < registers.size(); r++)
        unpack(t, registers[r], r / 2, left_[t.lane / 4 + r % 2 * 8]);
    }
  }
  void right_from_registers(Threads threads, const std::vector<Register>& registers) const {
    for (Thread t : threads) {
      for (size_t r = 0; r < registers.size(); r++) unpack(t, registers[r], r, right_[t.lane / 4]);
    }
  }
  // Four warps share the 64 rows of a `wgmma`.
  void left_from_memory(int warp, u64 descriptor, bool transposed) const {
    for (int row = 0; row < 16; row++)
      fetch(warp, descriptor, warp % 4 * 16 + row, transposed, left_[row]);
  }
  void right_from_memory(int warp, u64 descriptor, bool transposed) const {
    for (int column = 0; column < columns_; column++)
      fetch(warp, descriptor, column, transposed, right_[column]);
  }

  // results = sign * left * right + addends. An empty list adds nothing.
  void finish(Threads threads, const std::vector<Register>& results,
              std::span<const Register> addends, int sign) const {
    if (threads.lanes != ALL_LANES) throw Fault("a matrix product in a diverged warp");
    for (Thread t : threads) {
      u32 sums[128];
      for (size_t r = 0; r < results.size(); r++) {
        const float *row = left_[t.lane / 4 + r / 2 % 2 * 8],
                    *column = right_[r / 4 * 8 + t.lane % 4 * 2 + r % 2];
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int k = 0; k < depth_; k++) sum += double(row[k]) * column[k];
        sums[r] = truncated(sum * sign + (addends.empty() ? 0 : as_float(t[addends[r]])));
      }
      for (size_t r = 0; r < results.size(); r++) t[results[r]] = sums[r];
    }
  }

 private:
  // Tensor cores round their sums towards zero.
  static u32 truncated(double x) {
    float nearest = x;
    return bits_of(nearest) - (std::isfinite(nearest) && std::fabs(double(nearest)) > std::fabs(x));
  }

  // Four threads hold each `group` of 16 bytes of a line.
  void unpack(Thread t, Register r, int group, float* line) const {
    int each = 32 / type_.bits;
    for (int i = 0; i < each; i++)
      line[(group * 4 + t.lane % 4) * each + i] = decoded(type_.kind, type_.part(t[r], i));
  }

  // One row or column, by the PTX manual's "matrix descriptor" and its canonical layouts.
  void fetch(int warp, u64 descriptor, int index, bool transposed, float* line) const {
    constexpr int WIDTHS[] = {16, 128, 64, 32};
    auto field = [&](int at) { return u32(descriptor >> at & 0x3fff) << 4; };
    u32 start = field(0), leading = field(16), stride = field(32);
    int width = WIDTHS[descriptor >> 62], size = type_.bytes();
    if (transposed && width == 16) std::swap(leading, stride);
    for (int k = 0; k < depth_; k++) {
      u32 offset;
      if (transposed) {
        offset =
            index * size % width + index * size / width * leading + k % 8 * width + k / 8 * stride;
      } else {
        u32 along = width == 16 ? k * size / 16 * leading + k * size % 16 : k * size;
        offset = index / 8 * stride + index % 8 * width + along;
      }
      u32 address = swizzled(start + offset, width), bits = 0;
      // To save time, only the first element of each 16 bytes is checked.
      std::memcpy(
          &bits,
          address % 16 ? shared_memory.unchecked(address) : shared_memory.read(address, size, warp),
          size);
      line[k] = decoded(type_.kind, bits);
    }
  }

  Type type_;
  int columns_, depth_;
  static inline float left_[16][32], right_[256][32];
};

inline Action multiply_in_warp(Instruction& instruction) {
  if (!instruction.has("row") || !instruction.has("col")) throw Lacking("this layout");
  return [product = MatrixProduct(instruction), operands = instruction.operands](Threads threads) {
    product.left_from_registers(threads, operands[1].registers);
    product.right_from_registers(threads, operands[2].registers);
    product.finish(threads, operands[0].registers, operands[3].registers, 1);
  };
}

// `wgmma` ends at once here, so a missing wait for it goes unnoticed.
inline Action multiply_in_warp_group(Instruction& instruction) {
  if (!instruction.which({"fence", "commit_group", "wait_group"}).empty()) return do_nothing;
  if (!instruction.has("mma_async")) throw Lacking("this product");
  MatrixProduct product(instruction);
  Operand sums = instruction.operands.at(0), left = instruction.operands.at(1);
  bool in_registers = left.text[0] == '{';
  Register right = instruction[2], accumulates = instruction[3], left_sign = instruction[4],
           right_sign = instruction[5];
  Register left_transposed = instruction[6], right_transposed = instruction[in_registers ? 6 : 7];
  return [=](Threads threads) {
    Thread t = threads.first();
    if (in_registers) {
      product.left_from_registers(threads, left.registers);
    } else {
      product.left_from_memory(t.warp.id, t[left.registers[0]], t[left_transposed]);
    }
    product.right_from_memory(t.warp.id, t[right], t[right_transposed]);
    auto addends = std::span(sums.registers).first(t[accumulates] ? sums.registers.size() : 0);
    product.finish(threads, sums.registers, addends, int(t[left_sign]) * int(t[right_sign]));
  };
}

}  // namespace simulator
