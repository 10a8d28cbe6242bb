// A vector and an algorithm's scratch memory, both from the pool.
//   libdir=$(pkg-config --variable=libdir vmmpool)
//   nvcc -std=c++17 main.cu $(pkg-config --cflags --libs vmmpool) -Xlinker=-rpath=$libdir
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <iostream>
#include <vmmpool/thrust.hpp>

int main() {
  constexpr int count = 1 << 20;
  cudaStream_t stream;
  if (const cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) {
    std::cerr << cudaGetErrorString(error) << '\n';
    return 1;
  }

  {
    using allocator = vmmpool::device_allocator<int>;
    thrust::device_vector<int, allocator> values(count, allocator(stream));

    auto on_stream = thrust::cuda::par_nosync(vmmpool::scratch_allocator(stream)).on(stream);
    thrust::sequence(on_stream, values.begin(), values.end(), count, -1);
    thrust::sort(on_stream, values.begin(), values.end());
    cudaStreamSynchronize(stream);
    std::cout << "sorted from " << values.front() << " to " << values.back() << '\n';
  }
  cudaStreamDestroy(stream);

  pool_stats_t stats{};
  pool_stats(0, &stats, sizeof stats);
  std::cout << stats.total_allocations << " blocks, " << stats.live_allocations << " still live\n";
}
