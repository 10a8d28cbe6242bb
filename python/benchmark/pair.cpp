// Times a warm allocation and its free through c10::cuda::CUDACachingAllocator::get(), as a tensor
// makes them, under PyTorch's allocator and under the adapter. They take turns in one process.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cudasim.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <sstream>
#include <unordered_map>
#include <vector>

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;

// libtorch_cuda sets this, and is too large to load for nothing else.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace {

constexpr size_t kPairs = 4096;
// Steps between two readings of the clock: few enough to fall between two preemptions.
constexpr size_t kStretch = 128;
// The stretches that a busy stream's work takes, which is about 1000 allocations.
constexpr uint64_t kLatency = 16;
// The first rounds map memory, and are not timed.
constexpr size_t kColdRounds = 3;

// The letters are those of a trace.
enum class Action : char { kAllocate = 'a', kRecordStream = 'u', kFree = 'f', kSynchronize = 's' };

struct Step {
  Action action;
  size_t slot, size, stream;  // Stream 0 is the default one.
};

struct Workload {
  std::string name;
  std::vector<Step> steps;
  size_t slots = 0, streams = 1, rounds = 0;
  bool is_busy = false;
};

enum class Use { kDefaultStream, kSideStream, kRecordedIdle, kRecordedBusy };

struct Case {
  const char* name;
  size_t live;  // Each pair replaces one of this many blocks.
  int least_power, most_power;
  Use use;
};

constexpr Case kCases[] = {
    {"one 4 KiB block, default stream", 1, 12, 12, Use::kDefaultStream},
    {"one 4 KiB block, another stream", 1, 12, 12, Use::kSideStream},
    {"1000 live, 512 B to 16 MiB", 1000, 9, 24, Use::kDefaultStream},
    {"one 4 MiB block, recorded, idle", 1, 22, 22, Use::kRecordedIdle},
    {"one 4 MiB block, recorded, busy", 1, 22, 22, Use::kRecordedBusy},
    {"1000 live, recorded, idle", 1000, 9, 24, Use::kRecordedIdle},
    {"1000 live, recorded, busy", 1000, 9, 24, Use::kRecordedBusy},
};

[[noreturn]] void fail(const std::string& reason) {
  std::fprintf(stderr, "%s\n", reason.c_str());
  std::exit(1);
}

Workload pairs_of(const Case& test) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> power(test.least_power, test.most_power);
  Workload workload{test.name, {}, test.live, 2, 101, test.use == Use::kRecordedBusy};
  for (size_t pair = 0; pair < kPairs; ++pair) {
    const size_t slot = random() % test.live, size = static_cast<size_t>(std::exp2(power(random)));
    workload.steps.push_back({Action::kFree, slot, 0, 0});
    workload.steps.push_back({Action::kAllocate, slot, size, test.use == Use::kSideStream});
    if (test.use >= Use::kRecordedIdle) workload.steps.push_back({Action::kRecordStream, slot, 0, 1});
  }
  return workload;
}

// A trace of one device, as text. What is live at its end is freed, so that it can be replayed.
Workload trace_at(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) fail("cannot read " + path.string());
  Workload workload{path.stem(), {}, 0, 1, 7, true};
  std::unordered_map<uint64_t, size_t> slots;
  std::vector<size_t> vacant;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    char letter = 0;
    uint64_t id = 0;
    words >> letter;
    Step step{Action{letter}, 0, 0, 0};
    switch (step.action) {
      case Action::kAllocate:
        words >> id >> step.size >> step.stream;
        if (vacant.empty()) vacant.push_back(workload.slots++);
        step.slot = slots[id] = vacant.back();
        vacant.pop_back();
        break;
      case Action::kRecordStream:
        words >> id >> step.stream;
        step.slot = slots.at(id);
        break;
      case Action::kFree:
        words >> id;
        vacant.push_back(step.slot = slots.at(id));
        break;
      case Action::kSynchronize: words >> step.stream; break;
      default: continue;
    }
    if (!words) fail("cannot replay this line of " + path.string() + ": " + line);
    workload.streams = std::max(workload.streams, step.stream + 1);
    workload.steps.push_back(step);
  }
  for (size_t slot = 0; slot < workload.slots; ++slot) workload.steps.push_back({Action::kFree, slot, 0, 0});
  return workload;
}

// One allocator's replays of a workload. Each stretch counts at its fastest.
class Replays {
  const Workload& workload_;
  caching::CUDAAllocator* allocator_;
  std::vector<CUDAStream> streams_{c10::cuda::getDefaultCUDAStream()};
  std::vector<c10::DataPtr> blocks_;
  std::vector<double> fastest_;

  // Gives the step after the stretch, which ends early at a synchronization.
  const Step* run_stretch(const Step* step, const Step* end) {
    for (size_t current = SIZE_MAX; step != end && step->action != Action::kSynchronize; ++step) {
      c10::DataPtr& block = blocks_[step->slot];
      if (step->action == Action::kFree) {
        block.clear();
      } else if (step->action == Action::kRecordStream) {
        caching::get()->recordStream(block, streams_[step->stream]);
      } else {
        if (step->stream != current) c10::cuda::setCurrentCUDAStream(streams_[current = step->stream]);
        block = caching::get()->allocate(step->size);
      }
    }
    return step;
  }

 public:
  Replays(const Workload& workload, caching::CUDAAllocator* allocator)
      : workload_(workload), allocator_(allocator), blocks_(workload.slots) {
    while (streams_.size() < workload.streams) streams_.push_back(c10::cuda::getStreamFromPool());
  }

  ~Replays() {
    caching::allocator = allocator_;
    blocks_.clear();
    allocator_->emptyCache();
  }

  void run(bool is_timed) {
    caching::allocator = allocator_;
    const Step *step = workload_.steps.data(), *end = step + workload_.steps.size();
    for (size_t stretch = 0; step != end; ++stretch) {
      if (workload_.is_busy) {
        cudasim_advance(1);
        for (const CUDAStream& stream : streams_) cudasim_write(stream.stream(), 0, 0);
      }
      const auto start = std::chrono::steady_clock::now();
      step = run_stretch(step, step + std::min<size_t>(kStretch, end - step));
      const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
      if (stretch == fastest_.size()) fastest_.push_back(INFINITY);
      if (is_timed) fastest_[stretch] = std::min(fastest_[stretch], time.count());
      for (; step != end && step->action == Action::kSynchronize; ++step) streams_[step->stream].synchronize();
    }
  }

  double nanoseconds_a_block() const {
    const auto blocks = std::ranges::count(workload_.steps, Action::kAllocate, &Step::action);
    return std::reduce(fastest_.begin(), fastest_.end()) / static_cast<double>(blocks);
  }
};

void compare(const Workload& workload, caching::CUDAAllocator* native, caching::CUDAAllocator* adapter) {
  Replays theirs(workload, native), ours(workload, adapter);
  for (size_t round = 0; round < kColdRounds + workload.rounds; ++round) {
    theirs.run(round >= kColdRounds);
    ours.run(round >= kColdRounds);
  }
  const double their_time = theirs.nanoseconds_a_block(), our_time = ours.nanoseconds_a_block();
  std::printf("%-34s%7.0f ns%7.0f ns%8.2f\n", workload.name.c_str(), their_time, our_time, our_time / their_time);
}

void* load(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail(dlerror());
  return library;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3) fail("usage: pair LIBRARY ADAPTER [TRACE...]");
  // There is room for both allocators' caches.
  cudasim_set("capacity", uint64_t{256} << 30);
  cudasim_set("latency", kLatency);
  cudasim_set("races", 0);
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  caching::CUDAAllocator* native = caching::get();
  const auto install = reinterpret_cast<int (*)(void*, const char**)>(dlsym(load(arguments[2]), "vmmpool_install"));
  const char* reason = "the adapter was not installed";
  if (!install || install(load(arguments[1]), &reason) != 0) fail(reason);
  caching::CUDAAllocator* adapter = caching::get();
  adapter->init(c10::cuda::device_count());

  std::printf("%-34s%10s%10s%8s\n", "allocate and free", "default", "vmmpool", "ratio");
  for (const Case& test : kCases) compare(pairs_of(test), native, adapter);
  for (int index = 3; index < count; ++index) compare(trace_at(arguments[index]), native, adapter);
}
