/* Loads a library as Python loads a module, outside the global scope, and runs its `main`. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char** argv) {
  void* plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (!plugin) return puts(dlerror()), 1;
  /* The pool must not take the name from libraries such as libsolv. */
  if (dlsym(RTLD_DEFAULT, "pool_free")) return puts("pool_free is global"), 1;
  int (*run)(int, char**) = dlsym(plugin, "main");
  return run(argc - 1, argv + 1);
}
