/* The route for `ld --wrap=NAME`, which turns a program's calls of NAME into __wrap_NAME, and ours
 * of __real_NAME into NAME. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "hooks.h"

/* Hidden, so that each shared library that links this one keeps to its own copy of the runtime. */
#define WRAP(name, parameters, arguments)                                      \
  __attribute__((visibility("hidden"))) cudaError_t __wrap_##name parameters { \
    return HOOK(name) arguments;                                               \
  }
HOOKED_FUNCTIONS(WRAP)

/* Weak, so that a runtime which lacks one of the newer functions still links. */
#define IN_RUNTIME(name, parameters, arguments)                                    \
  __attribute__((weak)) cudaError_t __real_##name parameters;                      \
  cudaError_t REAL(name) parameters {                                              \
    return __real_##name ? __real_##name arguments : cudaErrorInitializationError; \
  }
RUNTIME_FUNCTIONS(IN_RUNTIME)

/* Most programs do not link the driver, and a linker may drop it from one whose calls are all
 * wrapped. */
static void* find_in_driver(const char* name) {
  void* function = dlsym(RTLD_DEFAULT, name);
  void* driver = function ? NULL : dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? dlsym(driver, name) : function;
}
#define IN_DRIVER(name, parameters, arguments) FORWARD(find_in_driver, name, parameters, arguments)
DRIVER_FUNCTIONS(IN_DRIVER)

#define CALL(name, parameters, arguments) \
  cudaError_t name parameters;            \
  cudaError_t REAL(name) parameters { return name arguments; }
CALLED_FUNCTIONS(CALL)

#define BIND(name) __typeof__(name)* POOL(name) = name;
POOL_FUNCTIONS(BIND)
