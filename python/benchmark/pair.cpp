// Times a warm allocation and its free through c10::cuda::CUDACachingAllocator::get(), as a tensor
// makes them, under PyTorch's allocator and under the adapter. They take turns in one process.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace caching = c10::cuda::CUDACachingAllocator;

// libtorch_cuda sets this, and is too large to load for nothing else.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace {

constexpr int kRounds = 101, kPairs = 4096;

struct Case {
  const char* name;
  size_t live;  // Each pair replaces one of this many blocks.
  int least_power, most_power;
  bool side_stream;
};

constexpr Case kCases[] = {
    {"one 4 KiB block, default stream", 1, 12, 12, false},
    {"one 4 KiB block, another stream", 1, 12, 12, true},
    {"1000 live, 512 B to 16 MiB", 1000, 9, 24, false},
};

struct Step {
  size_t slot, size;
};

std::vector<Step> steps_of(const Case& test) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> power(test.least_power, test.most_power);
  std::vector<Step> steps(kPairs);
  for (Step& step : steps) step = {random() % test.live, static_cast<size_t>(std::exp2(power(random)))};
  return steps;
}

double nanoseconds_a_pair(caching::CUDAAllocator* allocator, const std::vector<Step>& steps,
                          std::vector<c10::DataPtr>& blocks) {
  caching::allocator = allocator;
  const auto start = std::chrono::steady_clock::now();
  for (const auto [slot, size] : steps) {
    blocks[slot].clear();
    blocks[slot] = caching::get()->allocate(size);
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / kPairs;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void compare(const Case& test, caching::CUDAAllocator* native, caching::CUDAAllocator* adapter) {
  const c10::cuda::CUDAStreamGuard guard(test.side_stream ? c10::cuda::getStreamFromPool()
                                                          : c10::cuda::getDefaultCUDAStream());
  const std::vector<Step> steps = steps_of(test);
  std::vector<c10::DataPtr> native_blocks(test.live), adapter_blocks(test.live);
  std::vector<double> theirs, ours, ratios;
  // The medians leave out the first rounds, which are cold, and those that the system interrupts.
  for (int round = 0; round < kRounds; ++round) {
    theirs.push_back(nanoseconds_a_pair(native, steps, native_blocks));
    ours.push_back(nanoseconds_a_pair(adapter, steps, adapter_blocks));
    ratios.push_back(ours.back() / theirs.back());
  }
  std::printf("%-34s%7.0f ns%7.0f ns%8.2f\n", test.name, median(theirs), median(ours), median(ratios));
}

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  std::exit(1);
}

void* load(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail(dlerror());
  return library;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) fail("usage: pair LIBRARY ADAPTER");
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  caching::CUDAAllocator* native = caching::get();
  const auto install = reinterpret_cast<int (*)(void*, const char**)>(dlsym(load(arguments[2]), "vmmpool_install"));
  const char* reason = "the adapter was not installed";
  if (!install || install(load(arguments[1]), &reason) != 0) fail(reason);
  caching::CUDAAllocator* adapter = caching::get();
  adapter->init(c10::cuda::device_count());

  std::printf("%-34s%10s%10s%8s\n", "allocate and free", "default", "vmmpool", "ratio");
  for (const Case& test : kCases) compare(test, native, adapter);
}
