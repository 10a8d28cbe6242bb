// Buffers own their blocks, and a failure is a std::bad_alloc that says what was wrong.
#include <iostream>
#include <vector>
#include <vmmpool.hpp>

int main() {
  constexpr std::size_t MiB = 1 << 20;
  pool_stream_t stream = nullptr;  // or any cudaStream_t
  pool_set_limit(0, 256 * MiB);

  std::vector<vmmpool::buffer> batches;
  try {
    for (;;) batches.emplace_back(64 * MiB, stream);
  } catch (const vmmpool::out_of_memory& error) {
    std::cout << batches.size() << " batches fit. " << error.what() << '\n';
  }

  batches.clear();
  const vmmpool::buffer whole(256 * MiB, stream);
  std::cout << "Their memory now holds one buffer of " << whole.size() / MiB << " MiB\n";
}
