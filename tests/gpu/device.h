/* What the bundle's programs share: starting CUDA, the kernels, and failing with a reason. */
#ifndef GPU_DEVICE_H
#define GPU_DEVICE_H

#include <stdbool.h>
#include <stdint.h>

#include "cuda_driver.h"

#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define UNUSED __attribute__((unused))

/* The exit status of a case that this machine cannot run. */
enum { SKIPPED = 77 };

/* Prints a line and ends the process at once, whatever work is pending. */
_Noreturn void finish(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define MUST(call)                                                                  \
    do {                                                                            \
        int code_ = (call);                                                         \
        if (code_ != 0) finish(1, "%s:%d: %s gave %d", __FILE__, __LINE__, #call, code_); \
    } while (0)

/* Makes a device's primary context current, and loads the kernels into it. */
CUcontext use_device(int device);

/* Skips the case unless device 1 can reach device 0. */
void need_peer(void);

/* Skips the case unless the current device has managed memory, and this much free with plenty to
 * spare. More managed memory than is free can hang a card, and the pool does not refuse it. */
void need_managed(size_t size);

int attribute(int number);
bool is_stand_in(void);
double seconds_now(void);
void on_another_thread(void *(*body)(void *), void *argument);

CUstream new_stream(unsigned flags);

/* An event recorded on the stream now. */
CUevent mark(CUstream stream);

/* Orders the later work of one stream after the other's work so far. */
void wait_for(CUstream waiting, CUstream other);

/* Whether a query's result is "not ready". Any other error ends the process. */
bool is_pending(CUresult query);

/* Kernels, on the current device. On the stand-in a spin lasts until the host waits for it. */
void spin(CUstream stream, double milliseconds);
void fill(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed);
void verify(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed);
/* The same in a scattered order. The size must be a power of two. */
void verify_scattered(CUstream stream, CUdeviceptr address, size_t size, uint32_t seed);

/* Makes those three fill the whole device with threads, as a measure of bandwidth needs. Otherwise
 * they leave room for another stream's kernels. */
void use_large_grids(void);

/* Waits for the current device, and gives the number of words that `verify` has found wrong on it. */
uint32_t wrong_words(void);

/* A green context on all of device 0, or the case is skipped. Gives it, and a stream in it. */
CUcontext green_context(CUstream *stream);

#endif
