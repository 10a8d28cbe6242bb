/* The route for `ld --wrap=NAME`, which turns a program's calls of NAME into __wrap_NAME, and ours
 * of __real_NAME into NAME. */
#include "hooks.h"

/* Hidden, so that each shared library that links this one keeps to its own copy of the runtime. */
#define WRAP(name, parameters, arguments)                                      \
  cudaError_t __real_##name parameters;                                        \
  cudaError_t REAL(name) parameters { return __real_##name arguments; }        \
  __attribute__((visibility("hidden"))) cudaError_t __wrap_##name parameters { \
    return HOOK(name) arguments;                                               \
  }
HOOKED_FUNCTIONS(WRAP)

#define CALL(name, parameters, arguments) \
  cudaError_t name parameters;            \
  cudaError_t REAL(name) parameters { return name arguments; }
CALLED_FUNCTIONS(CALL)

#define BIND(name) __typeof__(name)* POOL(name) = name;
POOL_FUNCTIONS(BIND)
