/* The route for LD_PRELOAD. Every child process inherits it, so it needs no CUDA library, and it
 * keeps the pool's names out of the global scope: libsolv has a pool_free too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hooks.h"
#include "unreached.h" /* The build makes UNREACHED from unreached.txt. */

#define DEFINE_POOL(name) __typeof__(name)* POOL(name);
POOL_FUNCTIONS(DEFINE_POOL)

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static bool loaded;

/* The soname finds a copy that is already loaded, or else the one beside this library. */
static void load(void) {
  void* library = dlopen("libvmmpool.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) &&(POOL(name) = dlsym(library, #name))
  loaded = library POOL_FUNCTIONS(FIND);
  if (!loaded) fprintf(stderr, "vmmpool: allocations are left to CUDA: %s\n", dlerror());
}

/* Another library's constructor may allocate before ours has run. */
static bool pool_is_loaded(void) {
  pthread_once(&load_once, load);
  return loaded;
}

/* Loading starts nothing, and a package that looks for the pool later then finds this copy. */
__attribute__((constructor)) static void at_start(void) { pool_is_loaded(); }

static int copy_runtime_path(struct dl_phdr_info* object, size_t size, void* path) {
  (void)size;
  if (strncmp(basename(object->dlpi_name), "libcudart", strlen("libcudart")) != 0) return 0;
  snprintf(path, PATH_MAX, "%s", object->dlpi_name);
  return 1;
}

static void* find_in_runtime(const char* name) {
  void* function = dlsym(RTLD_NEXT, name);
  if (function) return function;
  /* A runtime that came with a plug-in, such as a Python module, is outside the global scope. The
   * handle stays open, so that the address stays valid. */
  char path[PATH_MAX];
  void* runtime =
      dl_iterate_phdr(copy_runtime_path, path) ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  return runtime ? dlsym(runtime, name) : NULL;
}

static void* find_in_driver(const char* name) {
  void* function = dlsym(RTLD_NEXT, name);
  void* driver = function ? NULL : dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? dlsym(driver, name) : function;
}

#define IN_RUNTIME(name, parameters, arguments) \
  FORWARD(find_in_runtime, name, parameters, arguments)
#define IN_DRIVER(name, parameters, arguments) FORWARD(find_in_driver, name, parameters, arguments)
RUNTIME_FUNCTIONS(IN_RUNTIME)
CALLED_FUNCTIONS(IN_RUNTIME)
DRIVER_FUNCTIONS(IN_DRIVER)

#define EXPORT(name, parameters, arguments) \
  cudaError_t name parameters { return (pool_is_loaded() ? HOOK(name) : REAL(name))arguments; }
HOOKED_FUNCTIONS(EXPORT)

/* `vmmpool run` speaks once for all its processes. Without it each speaks for itself, and only if
 * it used CUDA: most are shells and their tools. */
__attribute__((destructor)) static void at_end(void) {
  if (vmmpool_reached || !loaded || getenv(SOCKET_VARIABLE)) return;
  if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) return;
  fprintf(stderr, "vmmpool: %s never reached the pool.\n%s", program_invocation_short_name,
          UNREACHED);
}
