// What the C++ test programs share. Each runs the one case that its argument names, so that every
// case has a fresh process.
#pragma once

#include <dlfcn.h>
#include <vmmpool.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition); \
      std::_Exit(1);                                                               \
    }                                                                              \
  } while (0)

constexpr std::size_t MiB = 1 << 20;

// A function of a library that is already loaded, for programs that must not link it.
template <class Function>
Function* loaded(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  CHECK(handle && dlsym(handle, name));
  return reinterpret_cast<Function*>(dlsym(handle, name));
}
#define POOL(name) loaded<decltype(name)>("libvmmpool.so.1", #name)
#define DRIVER(name) loaded<decltype(name)>("libcuda.so.1", #name)

inline pool_stats_t stats(int device = 0) {
  pool_stats_t out;
  CHECK(POOL(pool_stats)(device, &out, sizeof out) == POOL_SUCCESS);
  return out;
}

// All zeros if the pool has no such block.
inline pool_block_info_t block_at(const void* address) {
  pool_block_info_t out;
  return POOL(pool_query)(address, &out, sizeof out) == POOL_SUCCESS ? out : pool_block_info_t{};
}

template <class Exception, class Action>
Exception thrown_by(Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error;
  }
  CHECK(!"it threw");
}

inline bool mentions(const std::exception& error, const char* text) {
  return std::string(error.what()).find(text) != std::string::npos;
}

inline std::map<std::string, void (*)()> cases;

#define CASE(name)                                            \
  static void name();                                         \
  static const bool name##_is_listed = (cases[#name] = name); \
  static void name()

// With no argument it lists the cases.
inline int run_case(int argc, char** argv) {
  if (argc > 1) cases.at(argv[1])();
  if (argc == 1) {
    for (const auto& entry : cases) std::puts(entry.first.c_str());
  }
  return 0;
}
