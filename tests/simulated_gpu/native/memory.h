// Shared and global memory, which check each access for alignment, bounds and races.
//
// A program's run is cut into phases by its barriers. Two accesses race if they fall in one phase,
// or in different programs, and one of them changes the byte.
#pragma once

#include <cstring>
#include <vector>

#include "fault.h"
#include "numbers.h"

namespace simulator {

constexpr u8 POISON = 0xff;  // NaN in every float format, and -1 as an index

// Programs run one after another, so there is one of each of these.
inline u32 running_program, phase = 1;

class SharedMemory {
 public:
  static constexpr u32 START = 1024, SIZE = 256 * 1024;

  void reset(u32 bytes) {
    end_ = START + bytes;
    std::memset(bytes_, POISON, end_);
  }

  const u8* read(u32 address, int size, int warp) {
    check_place(address, size, size);
    for (u32 at = address; at < address + size; at++) {
      if (writes_[at].is_by_another(warp) && writes_[at].warp != SEVERAL) race("wrote");
      reads_[at].note(warp);
    }
    return bytes_ + address;
  }

  void write(u32 address, const void* value, int size, int warp) {
    check_place(address, size, size);
    for (int i = 0; i < size; i++) write_byte(address + i, static_cast<const u8*>(value)[i], warp);
  }

  // An asynchronous copy has begun. Who reads before waiting for it finds poison.
  void reserve(u32 address, int size, int alignment, int warp) {
    check_place(address, size, alignment);
    for (u32 at = address; at < address + size; at++) {
      write_byte(at, POISON, warp);
      writes_[at] = {};
    }
  }

  u8* unchecked(u32 address) { return bytes_ + address; }

  // A generic address, which may point into any memory, is a pointer of the host.
  u64 generic_start() const { return reinterpret_cast<u64>(bytes_); }
  bool holds(u64 generic) const { return generic - generic_start() < SIZE; }

 private:
  static constexpr u8 SEVERAL = 0xff;

  struct Access {
    u32 when = 0;
    u8 warp = 0;

    bool is_by_another(int me) const { return when == phase && warp != me; }
    void note(int me) { *this = {phase, is_by_another(me) ? SEVERAL : u8(me)}; }
  };

  [[noreturn]] static void race(const std::string& verb) {
    throw Fault("a race in shared memory: another warp " + verb + " it");
  }

  void check_place(u32 address, int size, int alignment) const {
    if (address % alignment) throw Fault("a misaligned shared address");
    if (address < START || u64(address) + size > end_) throw Fault("a shared address out of range");
  }

  void write_byte(u32 at, u8 value, int warp) {
    if (value != bytes_[at]) {
      if (writes_[at].is_by_another(warp)) race("wrote");
      if (reads_[at].is_by_another(warp)) race("read");
    }
    writes_[at].note(warp);
    bytes_[at] = value;
  }

  alignas(1024) u8 bytes_[SIZE];
  Access reads_[SIZE], writes_[SIZE];
  u32 end_;
};

class GlobalMemory {
 public:
  // The next launch may touch these ranges, given as pairs of a start and a stop.
  void allow(const u64* ends, int count) {
    tensors_.clear();
    for (int i = 0; i < count; i++) tensors_.push_back({ends[2 * i], ends[2 * i + 1], {}});
  }

  const u8* read(u64 address, int size, int alignment, int thread) {
    Tensor& tensor = holder(address, size, alignment);
    for (int i = 0; i < size && !tensor.writers.empty(); i++) {
      if (tensor.writers[address - tensor.start + i].races_with(thread)) {
        throw Fault("a race in global memory: a read of another thread's write");
      }
    }
    return reinterpret_cast<u8*>(address);
  }

  void write(u64 address, const u8* value, int size, int thread) {
    Tensor& tensor = holder(address, size, size);
    u8* place = reinterpret_cast<u8*>(address);
    if (tensor.stop - tensor.start <= MOST_BYTES_WATCHED) {
      tensor.writers.resize(tensor.stop - tensor.start);
      for (int i = 0; i < size; i++) {
        Writer& writer = tensor.writers[address - tensor.start + i];
        if (writer.races_with(thread) && value[i] != place[i]) {
          throw Fault("a race in global memory: two values written");
        }
        writer = {phase, running_program, u32(thread)};
      }
    }
    std::memcpy(place, value, size);
  }

  // For atomics and the copy engine, which are checked for bounds and not for races.
  u8* bounded(u64 address, int size) {
    holder(address, size, size);
    return reinterpret_cast<u8*>(address);
  }

 private:
  static constexpr u64 MOST_BYTES_WATCHED = 1 << 25;  // each takes a Writer

  struct Writer {
    u32 when, program, thread;  // `when` is 0 if nobody has written

    bool races_with(u32 me) const {
      return when && (program != running_program || (when == phase && thread != me));
    }
  };
  struct Tensor {
    u64 start, stop;
    std::vector<Writer> writers;
  };

  Tensor& holder(u64 address, int size, int alignment) {
    if (address % alignment) throw Fault("a misaligned global address");
    for (Tensor& tensor : tensors_) {
      if (tensor.start <= address && address < tensor.stop && u64(size) <= tensor.stop - address)
        return tensor;
    }
    throw Fault("a global address outside the kernel's tensors");
  }

  std::vector<Tensor> tensors_;
};

inline SharedMemory shared_memory;
inline GlobalMemory global_memory;

// Where a byte of a tile lies in shared memory, if its rows of `width` bytes are swizzled.
inline u32 swizzled(u32 address, int width) {
  return width > 16 ? address ^ ((address >> 7 & (width / 16 - 1)) << 4) : address;
}

}  // namespace simulator
