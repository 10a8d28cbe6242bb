#include <cuda_driver.h>
#include <cudasim.h>
#include <ruby.h>

/* Live blocks from this extension's own allocator. */
extern size_t own_blocks;

void check(int result);
char *cumo_cuda_runtime_malloc(size_t size);
void cumo_cuda_runtime_free(char *address);
void cumo_cuda_runtime_free_no_raise(char *address);
