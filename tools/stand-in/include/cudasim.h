/*
 * The controls of the stand-in CUDA driver (target/release/sim/libcuda.so.1).
 *
 * A real driver has none of these symbols, so a program meant for both finds them with dlsym.
 * Every control is thread-safe and is not counted as a driver call. A name that the stand-in does
 * not know, of a setting or of a function, stops the program.
 *
 * To "stop the program" is to print one line that starts with "cudasim:" on stderr, and abort.
 * That happens at a race on physical bytes, at an unmap or free under work that the host has not
 * seen complete, at an access to memory that is unmapped or not granted, and at any other broken
 * rule. What a correct program can meet comes back as an error code: out of memory, no current
 * context, a reset context, and everything to do with stream capture.
 *
 * As on a GPU, the host cannot dereference device memory: use cuMemcpy. Managed and pinned memory
 * are ordinary host memory.
 */
#ifndef CUDASIM_H
#define CUDASIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;

/* As a latency: not until the host waits. As a size or a number of calls: without limit. */
#define CUDASIM_FOREVER UINT64_MAX

/*
 * Settings. Each starts from the environment variable CUDASIM_<NAME>, which takes a number, a size
 * ("4G", "512 MiB"; always powers of 1024), "on", "off" or "forever".
 *
 *   name             default  meaning
 *   devices          1        how many, 0 to 16; with 0, cuInit fails with 100. Before cuInit only.
 *   capacity         80 GiB   bytes on each device
 *   granularity      2 MiB    of virtual memory calls; a power of two. Before cuInit only.
 *   recommended_granularity
 *                    0        what the query recommends, if above `granularity`; a power of two
 *   vmm              1        0: attribute 102 is 0 and the virtual memory calls fail with 801
 *   posix_fd         1        0: attribute 103 is 0; creating a handle for export, and importing
 *                             one, fail with 801
 *   posix_fd_fails   0        1: attribute 103 stays 1, but creating a handle for export fails with 1
 *   rdma             1        0: attribute 116 is 0; creating an RDMA-capable handle fails with 801
 *   rdma_vmm         1        0: attribute 110 is 0; creating an RDMA-capable handle fails with 801
 *   rdma_fails       0        1: both stay 1 and the handle is created, but cuMemSetAccess on it
 *                             fails with 999, as on WSL2
 *   pinned_capacity  forever  pinned host bytes that the process may hold; more fails with 2
 *   managed          1        0: attribute 83 is 0 and cuMemAllocManaged fails with 801
 *   oversubscribe    1        more managed memory than the device has free is served, as on Linux.
 *                             0: it fails with 2. 2: it stops the program, for programs that are
 *                             also meant for a real card, which it can hang.
 *   unreported       0        free bytes that cuMemGetInfo leaves out, as on WSL2 and integrated GPUs
 *   max_reservation  forever  a larger cuMemAddressReserve fails with 2; 0 refuses them all
 *   peer             1        whether devices can reach each other's memory
 *   bytes            0        1: device memory keeps its bytes, shared by all mappings of a handle.
 *                             0: writes are dropped and copies out give zeros.
 *   garbage          219      with `bytes`, the value (0xdb) of each device byte not yet written
 *   latency          0        ticks from submitting work to its completion, or CUDASIM_FOREVER
 *   races            1        0: no check for races, nor for unmapping or freeing under work
 *   free_waits       0        1: cuMemFree and cuMemFreeHost wait for the device, as real drivers
 *                             are known to
 *   strict           1        0: a call that breaks a rule returns an error in place of stopping
 *                             the program. Races and bad accesses still stop it.
 *   exit_teardown    1        exit handlers registered before cuInit meet error 4, as on a GPU.
 *                             Before cuInit only.
 */
void cudasim_set(const char *name, uint64_t value);
uint64_t cudasim_get(const char *name);

/*
 * Time. Work completes `latency` ticks after it is submitted, or when the host waits for it. An
 * event completes with the work before it, so at once on an idle stream. Races do not depend on
 * time: work counts as over only once the host has *seen* it complete, by a synchronize, a
 * successful query, a host function or a user object's destructor.
 */
void cudasim_advance(uint64_t ticks);

/* Gives later work on one stream a latency of its own. Returns a CUresult. */
int cudasim_stream_latency(struct CUstream_st *stream, uint64_t ticks);

/* Completes a stream's work so far, unseen by the host until it asks. Returns a CUresult. */
int cudasim_finish(struct CUstream_st *stream);

/* The same for all work on every device. */
void cudasim_finish_all(void);

/* The wait hidden in cudaFree: for the current context's work, harming no capture. A CUresult. */
int cudasim_wait_device(void);

/* Returns once each host function and user-object destructor that is due has run. */
void cudasim_wait_callbacks(void);

/*
 * Kernels. Each submits work that touches a range, with the rights of the stream's device, and
 * returns a CUresult. They can be captured, and are then checked at each launch. Size 0 is work that
 * touches nothing. cudasim_write changes no byte and costs nothing for each: fill with cuMemsetD8Async.
 */
int cudasim_read(struct CUstream_st *stream, uint64_t address, size_t size);
int cudasim_write(struct CUstream_st *stream, uint64_t address, size_t size);

/* A read that also stops the program unless every byte is `value`. Device memory needs `bytes`. */
int cudasim_expect(struct CUstream_st *stream, uint64_t address, size_t size, uint8_t value);

/*
 * Faults. A function is named with or without its _v2 or _ptsz suffix, and all its versions count
 * as one. "*" is every function.
 */

/*
 * Makes `times` calls in a row fail with `code` and do nothing, from the `nth` call from now (1 is
 * the next). In the environment: CUDASIM_FAIL=function:nth:code[:times], several with commas.
 */
void cudasim_fail(const char *function, uint64_t nth, uint64_t times, int code);
void cudasim_clear_failures(void);

/* The next `calls` calls block on entry, holding no lock of the stand-in, until cudasim_release. */
void cudasim_hold(const char *function, uint64_t calls);

/* Returns 1 as soon as a thread is held in the function, or 0 after `timeout_ms`. */
int cudasim_wait_held(const char *function, uint64_t timeout_ms);
void cudasim_release(const char *function);

/* Every later call fails with `code` (700, say), but cuGetErrorName and -String. 0 undoes it. */
void cudasim_sticky_error(int code);

/* Every later call fails with 4, CUDA_ERROR_DEINITIALIZED, as at exit. */
void cudasim_deinitialize(void);

/* Counts. */
typedef struct cudasim_counts_t {
    /* Of the device asked for. */
    uint64_t held_bytes;      /* physical: handles and plain, managed and async allocations */
    uint64_t peak_held_bytes; /* for device -1, the peak of the sum */
    uint64_t handles;         /* from cuMemCreate, until released and unmapped */
    uint64_t mappings;
    uint64_t allocations;     /* live plain, managed and async ones */

    /* Of the process, alive now. */
    uint64_t reservations;
    uint64_t reserved_bytes;
    uint64_t events;
    uint64_t streams;         /* created ones, not the default streams */
    uint64_t user_objects;    /* until the destructor has returned */

    /* Of the process, since the last cudasim_reset_counts. */
    uint64_t calls;            /* of any driver function, failed ones too */
    uint64_t memory_calls;     /* reserve, create, map, set access, allocate, and their inverses */
    uint64_t synchronizations; /* of an event, a stream or a context; a free that waits */
    uint64_t stalls;           /* those of them that found work still running */
    uint64_t injected_failures;
    uint64_t invalidated_captures;
    double modelled_memory_us; /* by the cost model in docs/stand-in.md */
    double modelled_event_us;
} cudasim_counts_t;

/* Device -1 is all devices together. */
void cudasim_counts(int device, cudasim_counts_t *out);

/* Counts of what is shared with other processes, and with the host. */
typedef struct cudasim_transfers_t {
    /* Of the device asked for, alive now. None of it is part of held_bytes or handles. */
    uint64_t imported_handles;      /* one for each import, until released and unmapped */
    uint64_t imported_bytes;        /* their sizes */
    uint64_t imported_mapped_bytes; /* the sizes of their mappings */
    uint64_t ipc_mappings;          /* from cuIpcOpenMemHandle, until the last close */
    uint64_t pinned_allocations;    /* made in a context of the device */
    uint64_t pinned_bytes;
    uint64_t peak_pinned_bytes;

    /* Of the process, since the last cudasim_reset_counts. Failed calls do not count. */
    uint64_t exports;         /* cuMemExportToShareableHandle */
    uint64_t imports;         /* cuMemImportFromShareableHandle */
    uint64_t ipc_exports;     /* cuIpcGetMemHandle */
    uint64_t ipc_opens;       /* cuIpcOpenMemHandle */
    uint64_t bytes_to_host;   /* copied from device or managed memory to pinned or pageable */
    uint64_t bytes_to_device; /* and the other way */
} cudasim_transfers_t;

/* Device -1 is all devices together. */
void cudasim_transfers(int device, cudasim_transfers_t *out);

/* Calls of one function, or of "*". */
uint64_t cudasim_calls(const char *function);

/* The name, without suffix, of the driver function at `index`; NULL past the last. */
const char *cudasim_function(size_t index);

/* Zeroes what is counted since a reset, and lowers the peaks to what is held now. */
void cudasim_reset_counts(void);

#ifdef __cplusplus
}
#endif

#endif
