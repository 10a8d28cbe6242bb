/* The functions that the hook replaces. As in cumo, they are in a file apart from their callers. */
#include "cumo.h"

size_t own_blocks;

char *cumo_cuda_runtime_malloc(size_t size)
{
    CUdeviceptr address;
    check(cuMemAllocManaged(&address, size, 1));
    own_blocks++;
    return (char *)address;
}

/* The stand-in stops the program if this is given a pointer that is not its own. */
void cumo_cuda_runtime_free_no_raise(char *address)
{
    cudasim_wait_device();
    if (cuMemFree_v2((CUdeviceptr)address) == 0) own_blocks--;
}

void cumo_cuda_runtime_free(char *address)
{
    cumo_cuda_runtime_free_no_raise(address);
}
