// The pool beneath RMM's adaptors. For all of RAPIDS to use it:
//   rmm::mr::set_current_device_resource(vmmpool::rmm_resource{});
#include <iostream>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <vmmpool/rmm.hpp>

int main() {
  constexpr std::size_t bytes = 64 << 20;
  const cuda::stream_ref stream{cudaStreamLegacy};
  rmm::mr::statistics_resource_adaptor counted{vmmpool::rmm_resource{}};

  void* block = counted.allocate(stream, bytes, 256);
  pool_stats_t stats{};
  pool_stats(0, &stats, sizeof stats);
  std::cout << "RMM counts " << counted.get_bytes_counter().value << " bytes, and the pool "
            << stats.requested_bytes << '\n';
  counted.deallocate(stream, block, bytes, 256);
}
