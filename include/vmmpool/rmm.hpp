// The resource for RMM 26.06 or later. It needs RMM's library too, which defines the exceptions.
#ifndef VMMPOOL_RMM_HPP
#define VMMPOOL_RMM_HPP

#include <rmm/error.hpp>
#include <vmmpool/resource.hpp>

namespace vmmpool {

/// Throws what RMM's own resources do, so that code which spills or retries on those catches it.
using rmm_resource = basic_resource<rmm::out_of_memory, rmm::bad_alloc>;

}  // namespace vmmpool

#endif
