/* What joins the hooks to a route: wrap.c, for the linker, or preload.c, for the loader. */
#ifndef VMMPOOL_INTERPOSE_HOOKS_H
#define VMMPOOL_INTERPOSE_HOOKS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "runtime.h"

/* The library's side of the hooks. src/api/replacement.rs says what each does. Beside a
 * pool_status, the first three may give one of these. */
enum { LEFT_TO_CUDA = -1, NEEDS_WAIT = -2 };
enum { CURRENT_DEVICE = -1 };
pool_status pool_replacement_malloc(void** out, size_t size, cudaStream_t stream, bool is_async);
pool_status pool_replacement_free(void* ptr, bool has_waited);
pool_status pool_replacement_free_async(void* ptr, cudaStream_t stream);
pool_status pool_replacement_reset_device(int device, cudaError_t (*reset)(void),
                                          cudaError_t* result);
void pool_replacement_make_room(int device);
bool pool_replacement_finish_frees(bool (*wait)(void));
void pool_replacement_release_idle(void);
uint64_t pool_replacement_room_under_limit(void); /* UINT64_MAX if there is no limit */
void pool_replacement_synchronized(void);
void pool_replacement_set_threshold(int device, uint64_t bytes);
void pool_replacement_leave_async_to_cuda(void);
void pool_replacement_note_capture(cudaStream_t stream, bool begins);

#pragma GCC visibility push(hidden)

/* hooks.c defines each HOOK, and the route each REAL. The prefixes keep them apart from the names
 * of a program that links the static library. */
#define HOOK(name) vmmpool_hook_##name
#define REAL(name) vmmpool_real_##name

#define DECLARE_HOOK(name, parameters, arguments) cudaError_t HOOK(name) parameters;
#define DECLARE_REAL(name, parameters, arguments) cudaError_t REAL(name) parameters;
HOOKED_FUNCTIONS(DECLARE_HOOK)
HOOKED_FUNCTIONS(DECLARE_REAL)
CALLED_FUNCTIONS(DECLARE_REAL)

/* Defines a REAL that is looked up, with `find`, at its first call for each of `count` libraries.
 */
#define FORWARD_TO(index, count, find, name, parameters, arguments)      \
  cudaError_t REAL(name) parameters {                                    \
    static _Atomic(void*) found[count];                                  \
    __typeof__(REAL(name))* function = found[index];                     \
    if (!function) found[index] = function = find(#name);                \
    return function ? function arguments : cudaErrorInitializationError; \
  }
#define FORWARD(...) FORWARD_TO(0, 1, __VA_ARGS__)

/* The pool's functions that the hooks call. The route points each POOL at the library's. */
#define POOL(name) vmmpool_##name
#define POOL_FUNCTIONS(X)                 \
  X(pool_replacement_malloc)              \
  X(pool_replacement_free)                \
  X(pool_replacement_free_async)          \
  X(pool_replacement_reset_device)        \
  X(pool_replacement_make_room)           \
  X(pool_replacement_finish_frees)        \
  X(pool_replacement_release_idle)        \
  X(pool_replacement_room_under_limit)    \
  X(pool_replacement_synchronized)        \
  X(pool_replacement_set_threshold)       \
  X(pool_replacement_leave_async_to_cuda) \
  X(pool_replacement_note_capture)        \
  X(pool_reset_peaks)                     \
  X(pool_query)                           \
  X(pool_stats)                           \
  X(pool_trim)                            \
  X(pool_enable_peer)                     \
  X(pool_last_error)

#define DECLARE_POOL(name) extern __typeof__(name)* POOL(name);
POOL_FUNCTIONS(DECLARE_POOL)

/* Set by `vmmpool run`: the abstract Unix socket on which it hears that the pool was reached. */
#define SOCKET_VARIABLE "_VMMPOOL_RUN_SOCKET"

/* announce.c: notes that an allocation has reached the pool, and tells `vmmpool run`. */
void vmmpool_announce(void);
extern atomic_bool vmmpool_reached;

#pragma GCC visibility pop

#endif
