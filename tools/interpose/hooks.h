/* What joins the hooks to a route: wrap.c, for the linker, or preload.c, for the loader. */
#ifndef VMMPOOL_INTERPOSE_HOOKS_H
#define VMMPOOL_INTERPOSE_HOOKS_H

#include <stdatomic.h>

#include "runtime.h"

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

/* The pool's functions that the hooks call. The route points each POOL at the library's. */
#define POOL(name) vmmpool_##name
#define POOL_FUNCTIONS(X) \
  X(pool_malloc_ex)       \
  X(pool_free)            \
  X(pool_free_sync)       \
  X(pool_query)           \
  X(pool_stats)           \
  X(pool_trim)            \
  X(pool_enable_peer)     \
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
