/* Succeeds only if the linker has sent its allocation to the pool. */
#include <cuda_runtime_api.h>
#include <vmmpool.h>

int main(void) {
  void* block;
  return cudaMallocAsync(&block, 1000, 0) || pool_query(block, NULL, 0) || cudaFreeAsync(block, 0);
}
