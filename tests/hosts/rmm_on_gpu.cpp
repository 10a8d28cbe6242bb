// RMM's containers on the pool. They call NVIDIA's runtime, so this runs only in the GPU bundle.
#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <vmmpool/rmm.hpp>

#include "check.h"

int main() {
  rmm::mr::set_current_device_resource(vmmpool::rmm_resource{});
  const rmm::cuda_stream stream;
  {
    const int seven = 7;
    rmm::device_uvector<int> values(MiB, stream);
    values.set_element_async(5, seven, stream);
    values.resize(16 * MiB, stream);
    CHECK(values.element(5, stream) == seven && stats().requested_bytes == 64 * MiB);
    thrown_by<rmm::out_of_memory>([&] { values.resize(std::size_t{1} << 48, stream); });
  }
  CHECK(stats().total_allocations == 2 && stats().live_allocations == 0);
}
