// An ordinary CUDA program, which knows nothing of the pool. See CMakeLists.txt for the two ways
// to put it there, and run it with VMMPOOL_LOG=debug to watch.
#include <cstdio>
#include <cstdlib>

__global__ void scale(float* values, float factor) {
  values[blockIdx.x * blockDim.x + threadIdx.x] *= factor;
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA error %d: %s\n", error, cudaGetErrorString(error));
  std::exit(1);
}

int main() {
  constexpr int count = 1 << 24;
  for (int step = 0; step < 100; step++) {
    float* values;
    check(cudaMalloc(&values, count * sizeof *values));
    check(cudaMemset(values, 0, count * sizeof *values));
    scale<<<count / 256, 256>>>(values, 2);
    check(cudaGetLastError());
    check(cudaFree(values));
  }
  std::puts("100 steps done");
}
