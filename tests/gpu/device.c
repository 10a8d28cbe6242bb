#include "device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#pragma weak cuDeviceGetDevResource
#pragma weak cuDevResourceGenerateDesc
#pragma weak cuGreenCtxCreate
#pragma weak cuCtxFromGreenCtx
#pragma weak cuGreenCtxStreamCreate

extern const char kernels_ptx[];
__asm__(".pushsection .rodata\nkernels_ptx: .incbin \"kernels.ptx\"\n.byte 0\n.popsection");

static struct kernels {
    /* Tells a context that was reset. */
    unsigned long long context_id;
    CUfunction spin, fill, count, count_scattered;
    CUdeviceptr counter;
} loaded[2];

void finish(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    _exit(status);
}

CUcontext use_device(int device) {
    CUcontext context;
    unsigned long long id;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
    MUST(cuCtxGetId(context, &id));
    struct kernels *kernels = &loaded[device];
    if (kernels->spin && kernels->context_id == id) return context;

    CUmodule module;
    kernels->context_id = id;
    MUST(cuModuleLoadData(&module, kernels_ptx));
    MUST(cuModuleGetFunction(&kernels->spin, module, "bundle_spin"));
    MUST(cuModuleGetFunction(&kernels->fill, module, "bundle_fill"));
    MUST(cuModuleGetFunction(&kernels->count, module, "bundle_count"));
    MUST(cuModuleGetFunction(&kernels->count_scattered, module, "bundle_count_scattered"));
    MUST(cuMemAlloc(&kernels->counter, sizeof(uint32_t)));
    /* A kernel's first launch may wait for the device, so get that over with. */
    spin(NULL, 0);
    fill(NULL, kernels->counter, sizeof(uint32_t), 0);
    verify(NULL, kernels->counter, 0, 0);
    MUST(cuCtxSynchronize());
    return context;
}

void need_peer(void) {
    int devices, can = 0;
    MUST(cuDeviceGetCount(&devices));
    if (devices > 1) MUST(cuDeviceCanAccessPeer(&can, 1, 0));
    if (!can) finish(SKIPPED, "needs a second device that can reach the first");
}

void need_managed(size_t size) {
    size_t free_bytes, total;
    MUST(cuMemGetInfo(&free_bytes, &total));
    if (!attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)) finish(SKIPPED, "the device has no managed memory");
    if (free_bytes < size + 256 * MIB) finish(SKIPPED, "too little memory is free for managed memory");
}

int attribute(int number) {
    int value;
    MUST(cuDeviceGetAttribute(&value, number, 0));
    return value;
}

bool is_stand_in(void) { return dlsym(RTLD_DEFAULT, "cudasim_set") != NULL; }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void on_another_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, body, argument));
    MUST(pthread_join(thread, NULL));
}

CUstream new_stream(unsigned flags) {
    CUstream stream;
    MUST(cuStreamCreate(&stream, flags));
    return stream;
}

CUevent mark(CUstream stream) {
    CUevent event;
    MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    MUST(cuEventRecord(event, stream));
    return event;
}

void wait_for(CUstream waiting, CUstream other) {
    CUevent event = mark(other);
    MUST(cuStreamWaitEvent(waiting, event, 0));
    MUST(cuEventDestroy(event));
}

bool is_pending(CUresult query) {
    if (query != CUDA_ERROR_NOT_READY) MUST(query);
    return query == CUDA_ERROR_NOT_READY;
}

static struct kernels *current_kernels(void) {
    CUdevice device;
    MUST(cuCtxGetDevice(&device));
    return &loaded[device];
}

void spin(CUstream stream, double milliseconds) {
    uint64_t nanoseconds = (uint64_t)(milliseconds * 1e6);
    void *parameters[] = {&nanoseconds};
    MUST(cuLaunchKernel(current_kernels()->spin, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
}

static bool is_grid_large;

void use_large_grids(void) { is_grid_large = true; }

enum { THREADS = 256, FEW_BLOCKS = 256, MANY_BLOCKS = 16384 };

static void sweep(CUfunction kernel, CUstream stream, CUdeviceptr address, size_t size, uint32_t seed) {
    uint64_t words = size / sizeof(uint32_t);
    /* Spread out, so that one block's pattern is not another's, shifted a little. */
    uint32_t first = seed * 0x9e3779b9u;
    void *parameters[] = {&address, &words, &first, &current_kernels()->counter};
    unsigned blocks = is_grid_large ? MANY_BLOCKS : FEW_BLOCKS;
    MUST(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL));
}

void fill(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed) {
    sweep(current_kernels()->fill, stream, address, size, seed);
}

void verify(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed) {
    sweep(current_kernels()->count, stream, address, size, seed);
}

void verify_scattered(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed) {
    sweep(current_kernels()->count_scattered, stream, address, size, seed);
}

uint32_t wrong_words(void) {
    uint32_t count;
    MUST(cuCtxSynchronize());
    MUST(cuMemcpyDtoH(&count, current_kernels()->counter, sizeof count));
    return count;
}

CUcontext green_context(CUstream *stream) {
    uint64_t resource[128] = {0};
    CUdevResourceDesc description;
    CUgreenCtx green;
    CUcontext context;
    if (!cuGreenCtxStreamCreate) finish(SKIPPED, "this driver has no streams in green contexts");
    CUresult made = cuDeviceGetDevResource(0, resource, CU_DEV_RESOURCE_TYPE_SM);
    if (!made) made = cuDevResourceGenerateDesc(&description, (void *)resource, 1);
    if (!made) made = cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    if (made) finish(SKIPPED, "no green context can be made here (%d)", made);
    MUST(cuCtxFromGreenCtx(&context, green));
    MUST(cuGreenCtxStreamCreate(stream, green, CU_STREAM_NON_BLOCKING, 0));
    return context;
}
