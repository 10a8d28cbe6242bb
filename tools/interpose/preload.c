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

/* A process may have several runtimes, each with its own last error. They give their functions
 * different versions, so a hook is exported in each of those, and calls the runtime that its caller
 * was linked with. preload.map lists them too. */
static const char* const versions[] = {NULL, "libcudart.so.11.0", "libcudart.so.12",
                                       "libcudart.so.13"};
static _Thread_local int callers_version;

static bool is_runtime(const char* path) {
  return strncmp(basename(path), "libcudart", strlen("libcudart")) == 0;
}

struct runtime_search {
  int to_skip;
  char path[PATH_MAX];
};

static int copy_runtime_path(struct dl_phdr_info* object, size_t size, void* given) {
  (void)size;
  struct runtime_search* search = given;
  if (!is_runtime(object->dlpi_name) || search->to_skip-- > 0) return 0;
  snprintf(search->path, PATH_MAX, "%s", object->dlpi_name);
  return 1;
}

static void* find_in_runtime(const char* name) {
  const char* version = versions[callers_version];
  Dl_info found;
  void* function = dlsym(RTLD_NEXT, name);
  /* Another library that stands in front of the runtime keeps its place. */
  if (function && dladdr(function, &found) && !is_runtime(found.dli_fname)) return function;
  /* A runtime that came with a plug-in, such as a Python module, is outside the global scope. The
   * handle stays open, so that the address stays valid. */
  for (int number = 0;; number++) {
    struct runtime_search search = {.to_skip = number};
    if (!dl_iterate_phdr(copy_runtime_path, &search)) return function;
    void* runtime = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    void* own = !runtime ? NULL : version ? dlvsym(runtime, name, version) : dlsym(runtime, name);
    if (own) return own;
  }
}

static void* find_in_driver(const char* name) {
  void* function = dlsym(RTLD_NEXT, name);
  void* driver = function ? NULL : dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? dlsym(driver, name) : function;
}

#define IN_RUNTIME(name, parameters, arguments)                                          \
  FORWARD_TO(callers_version, sizeof versions / sizeof *versions, find_in_runtime, name, \
             parameters, arguments)
#define IN_DRIVER(name, parameters, arguments) FORWARD(find_in_driver, name, parameters, arguments)
RUNTIME_FUNCTIONS(IN_RUNTIME)
CALLED_FUNCTIONS(IN_RUNTIME)
DRIVER_FUNCTIONS(IN_DRIVER)

#define HOOK_IF_LOADED(name) (pool_is_loaded() ? HOOK(name) : REAL(name))
#define EXPORT(name, parameters, arguments) \
  cudaError_t name parameters { return HOOK_IF_LOADED(name) arguments; }
DRIVER_FUNCTIONS(EXPORT)

#define EXPORT_AS(version, suffix, name, parameters, arguments) \
  cudaError_t vmmpool_##name##_##version parameters {           \
    callers_version = version;                                  \
    return HOOK_IF_LOADED(name) arguments;                      \
  }                                                             \
  __asm__(".symver vmmpool_" #name "_" #version ", " #name suffix);
#define EXPORT_IN_EACH_VERSION(...)               \
  EXPORT_AS(0, "@@VMMPOOL", __VA_ARGS__)          \
  EXPORT_AS(1, "@libcudart.so.11.0", __VA_ARGS__) \
  EXPORT_AS(2, "@libcudart.so.12", __VA_ARGS__)   \
  EXPORT_AS(3, "@libcudart.so.13", __VA_ARGS__)
RUNTIME_FUNCTIONS(EXPORT_IN_EACH_VERSION)

/* `vmmpool run` speaks once for all its processes. Without it each speaks for itself, and only if
 * it used CUDA: most are shells and their tools. */
__attribute__((destructor)) static void at_end(void) {
  if (vmmpool_reached || !loaded || getenv(SOCKET_VARIABLE)) return;
  if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) return;
  fprintf(stderr, "vmmpool: %s never reached the pool.\n%s", program_invocation_short_name,
          UNREACHED);
}
