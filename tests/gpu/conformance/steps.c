/* The steps and answers that questions share. */
#include "conformance.h"

void answer_call(CUresult result) {
    if (result) answer("refused (%d)", result);
    answer("accepted");
}

void answer_whether(bool yes) { answer("%s", yes ? "yes" : "no"); }

void answer_use(CUdeviceptr address, size_t size) {
    fill(NULL, address, size, 1);
    CUresult result = cuCtxSynchronize();
    if (result) answer("faults (%d)", result);
    verify(NULL, address, size, 1);
    answer("%s", wrong_words() ? "wrong bytes" : "works");
}

CUmemAllocationProp device_memory(void) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
}

size_t granule(void) {
    CUmemAllocationProp properties = device_memory();
    size_t size;
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
        finish(SKIPPED, "the device has no virtual memory calls");
    }
    MUST(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return size;
}

CUdeviceptr reserve(size_t size) {
    CUdeviceptr address;
    MUST(cuMemAddressReserve(&address, size, 0, 0, 0));
    return address;
}

CUmemGenericAllocationHandle create(size_t size) {
    CUmemAllocationProp properties = device_memory();
    CUmemGenericAllocationHandle handle;
    MUST(cuMemCreate(&handle, size, &properties, 0));
    return handle;
}

CUresult grant(CUdeviceptr address, size_t size, int device) {
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuMemSetAccess(address, size, &access, 1);
}

CUdeviceptr usable_mapping(CUmemGenericAllocationHandle handle, size_t size) {
    CUdeviceptr address = reserve(size);
    MUST(cuMemMap(address, size, 0, handle, 0));
    MUST(grant(address, size, 0));
    return address;
}
