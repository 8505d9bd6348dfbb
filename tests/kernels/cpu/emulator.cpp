// Follows a kernel's source. The file holds the number of tensors, a gap, a Call whose addresses
// are offsets, the numbers and the tensors. The Status goes over its first two words.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int, char** arguments) {
  using namespace attnfuse;
  int file = open(arguments[1], O_RDWR);
  void* image = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  i64 *words = static_cast<i64*>(image), count = words[0];
  for (i64 n = 4; n < 4 + count; n++)
    if (words[n]) words[n] += reinterpret_cast<i64>(image);
  asm volatile("" ::: "memory");  // the kernel reads those words as pointers
  Status status = run(reinterpret_cast<const Call*>(words + 2), words + 4 + count);
  words[0] = status.code, words[1] = status.index;
}
