/* Addresses, handles, mappings, and sharing them. */
#include "conformance.h"

static void granularity(UNUSED int variant) { answer("%zu KiB", granule() >> 10); }

static void recommended(UNUSED int variant) {
    CUmemAllocationProp properties = device_memory();
    size_t minimum = granule(), size;
    MUST(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    answer("%s (%zu KiB)", size && size % minimum == 0 ? "yes" : "no", size >> 10);
}

enum call {
    CREATE_ODD_SIZE, RESERVE_ODD_ALIGNMENT, FREE_PART, FREE_MAPPED, MAP_ODD_ADDRESS, MAP_PART, MAP_OFFSET,
    MAP_OVER, MAP_UNRESERVED, GRANT_MIXED, GRANT_PART, GRANT_HOST, UNMAP_PART, UNMAP_SEVERAL, UNMAP_MIXED,
    UNMAP_HOLE, IPC, EXPORT
};

/* One call on a reservation of 8 granules that holds mappings of 2, 1 and 1, a hole, and one of 1. */
static void one_call(int call) {
    size_t g = granule();
    CUdeviceptr base = reserve(8 * g), other;
    CUmemGenericAllocationHandle pair = create(2 * g), handle;
    CUmemAllocationProp properties = device_memory();
    CUmemAccessDesc host = {{CU_MEM_LOCATION_TYPE_HOST, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUipcMemHandle ipc;
    int descriptor;
    MUST(cuMemMap(base, 2 * g, 0, create(2 * g), 0));
    MUST(cuMemMap(base + 2 * g, g, 0, create(g), 0));
    MUST(cuMemMap(base + 3 * g, g, 0, create(g), 0));
    MUST(cuMemMap(base + 5 * g, g, 0, create(g), 0));
    switch ((enum call)call) {
    case CREATE_ODD_SIZE: answer_call(cuMemCreate(&handle, g + 4096, &properties, 0));
    case RESERVE_ODD_ALIGNMENT: answer_call(cuMemAddressReserve(&other, g, 3 * g, 0, 0));
    case FREE_PART: answer_call(cuMemAddressFree(reserve(2 * g), g));
    case FREE_MAPPED: answer_call(cuMemAddressFree(base, 8 * g));
    case MAP_ODD_ADDRESS: answer_call(cuMemMap(base + 6 * g + 4096, g, 0, create(g), 0));
    case MAP_PART: answer_call(cuMemMap(base + 6 * g, g, 0, pair, 0));
    case MAP_OFFSET: answer_call(cuMemMap(base + 6 * g, g, g, pair, 0));
    case MAP_OVER: answer_call(cuMemMap(base + 2 * g, g, 0, create(g), 0));
    case MAP_UNRESERVED:
        other = reserve(2 * g);
        MUST(cuMemAddressFree(other, 2 * g));
        answer_call(cuMemMap(other, 2 * g, 0, pair, 0));
    case GRANT_MIXED: answer_call(grant(base, 4 * g, 0));
    case GRANT_PART: answer_call(grant(base, g, 0));
    case GRANT_HOST: answer_call(cuMemSetAccess(base, 2 * g, &host, 1));
    case UNMAP_PART: answer_call(cuMemUnmap(base, g));
    case UNMAP_SEVERAL: answer_call(cuMemUnmap(base + 2 * g, 2 * g));
    case UNMAP_MIXED: answer_call(cuMemUnmap(base, 4 * g));
    case UNMAP_HOLE: answer_call(cuMemUnmap(base + 3 * g, 3 * g));
    case IPC: answer_call(cuIpcGetMemHandle(&ipc, usable_mapping(pair, 2 * g)));
    case EXPORT:
        answer_call(cuMemExportToShareableHandle(&descriptor, pair, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    }
}

static void hint(UNUSED int variant) {
    size_t size = 32 * granule();
    CUdeviceptr first = reserve(2 * size), second;
    MUST(cuMemAddressFree(first, 2 * size));
    MUST(cuMemAddressReserve(&second, size, 0, first + size, 0));
    answer_whether(second == first + size);
}

static void across_reservations(int is_grant) {
    size_t g = granule(), size = 32 * g;
    CUdeviceptr both = reserve(2 * size), first, second;
    MUST(cuMemAddressFree(both, 2 * size));
    MUST(cuMemAddressReserve(&first, size, 0, both, 0));
    MUST(cuMemAddressReserve(&second, size, 0, first + size, 0));
    if (second != first + size) finish(SKIPPED, "no adjacent reservations");
    if (!is_grant) answer_call(cuMemMap(second - g, 2 * g, 0, create(2 * g), 0));
    MUST(cuMemMap(second - g, g, 0, create(g), 0));
    MUST(cuMemMap(second, g, 0, create(g), 0));
    answer_call(grant(second - g, 2 * g, 0));
}

static size_t device_size(void) {
    size_t total;
    MUST(cuDeviceTotalMem(&total, 0));
    return total / granule() * granule();
}

static void reserve_much(UNUSED int variant) {
    CUdeviceptr address;
    answer_call(cuMemAddressReserve(&address, 8 * device_size(), 0, 0, 0));
}

static void create_too_much(UNUSED int variant) {
    CUmemAllocationProp properties = device_memory();
    CUmemGenericAllocationHandle handle;
    answer("error %d", cuMemCreate(&handle, 2 * device_size(), &properties, 0));
}

static void ungranted(int is_second_mapping) {
    CUmemGenericAllocationHandle handle = create(granule());
    CUdeviceptr address = reserve(granule());
    if (is_second_mapping) usable_mapping(handle, granule());
    MUST(cuMemMap(address, granule(), 0, handle, 0));
    answer_use(address, granule());
}

static void aliases(UNUSED int variant) {
    size_t size = 12 * granule();
    CUmemGenericAllocationHandle handle = create(size);
    CUdeviceptr old = usable_mapping(handle, size), moved = usable_mapping(handle, size);
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    /* Reading first leaves old bytes in whatever cache goes by address. */
    fill(first, moved, size, 1);
    verify(first, moved, size, 1);
    fill(first, old, size, 2);
    MUST(cuStreamWaitEvent(second, mark(first), 0));
    verify(second, moved, size, 2);
    answer_whether(wrong_words() == 0);
}

static void unmap_one_alias(UNUSED int variant) {
    size_t size = granule();
    CUmemGenericAllocationHandle handle = create(size);
    CUdeviceptr old = usable_mapping(handle, size), moved = usable_mapping(handle, size);
    fill(NULL, moved, size, 1);
    spin(NULL, LONG_MS);
    verify(NULL, moved, size, 1);
    MUST(cuMemUnmap(old, size));
    answer_whether(wrong_words() == 0);
}

static void use_after_release(UNUSED int variant) {
    CUmemGenericAllocationHandle handle = create(granule());
    CUdeviceptr address = usable_mapping(handle, granule());
    MUST(cuMemRelease(handle));
    answer_use(address, granule());
}

static void memory_returns(UNUSED int variant) {
    size_t size = 128 * granule(), before, after, total;
    CUmemGenericAllocationHandle handle = create(size);
    CUdeviceptr address = usable_mapping(handle, size);
    MUST(cuMemRelease(handle));
    MUST(cuMemGetInfo(&before, &total));
    MUST(cuMemUnmap(address, size));
    MUST(cuMemGetInfo(&after, &total));
    answer_whether(after > before + size / 2);
}

static void unmap_under_work(UNUSED int variant) {
    CUdeviceptr address = usable_mapping(create(granule()), granule());
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    spin(stream, LONG_MS);
    fill(stream, address, granule(), 1);
    MUST(cuMemUnmap(address, granule()));
    answer("%s", cuCtxSynchronize() ? "faults" : "works");
}

static void no_context(UNUSED int variant) {
    size_t size = granule();
    MUST(cuCtxSetCurrent(NULL));
    CUmemGenericAllocationHandle handle = create(size);
    CUdeviceptr address = usable_mapping(handle, size);
    MUST(cuMemUnmap(address, size));
    MUST(cuMemRelease(handle));
    answer_call(cuMemAddressFree(address, size));
}

static void peer(int is_granted) {
    need_peer();
    CUcontext owner = use_device(0);
    CUdeviceptr address = usable_mapping(create(granule()), granule());
    use_device(1);
    if (is_granted) MUST(grant(address, granule(), 1));
    else MUST(cuCtxEnablePeerAccess(owner, 0));
    answer_use(address, granule());
}

static void rdma(UNUSED int variant) {
    CUmemAllocationProp properties = device_memory();
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address = reserve(granule());
    if (!attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) finish(SKIPPED, "no RDMA");
    properties.allocFlags.gpuDirectRDMACapable = 1;
    CUresult result = cuMemCreate(&handle, granule(), &properties, 0);
    if (!result) result = cuMemMap(address, granule(), 0, handle, 0);
    answer_call(result ? result : grant(address, granule(), 0));
}

static void plain_alignment(UNUSED int variant) {
    CUdeviceptr bits = 0, address;
    for (size_t size = 1; size < 4 * MIB; size = size * 3 + 1) {
        MUST(cuMemAlloc(&address, size));
        bits |= address;
    }
    answer_whether(bits % 512 == 0);
}

const struct question memory_questions[] = {
    {OPEN, "What is the granularity?", "2048 KiB", granularity, 0},
    {RULE, "Is the recommended granularity a multiple of it?", "yes", recommended, 0},
    {RULE, "Create a size that is no multiple of it", "refused", one_call, CREATE_ODD_SIZE},
    {RULE, "Create twice the device", "error 2", create_too_much, 0},
    {RULE, "Reserve with an alignment that is no power of two", "refused", one_call, RESERVE_ODD_ALIGNMENT},
    {OPEN, "Reserve 8 times the device", "accepted", reserve_much, 0},
    {OPEN, "Is a reservation's address hint followed?", "no", hint, 0},
    {RULE, "Free part of a reservation", "refused", one_call, FREE_PART},
    {OPEN, "Free a reservation with mappings inside", "refused", one_call, FREE_MAPPED},
    {RULE, "Map at an address that is no multiple of the granularity", "refused", one_call, MAP_ODD_ADDRESS},
    {RULE, "Map part of a handle", "refused", one_call, MAP_PART},
    {RULE, "Map from an offset", "refused", one_call, MAP_OFFSET},
    {RULE, "Map over a mapping", "refused", one_call, MAP_OVER},
    {RULE, "Map outside any reservation", "refused", one_call, MAP_UNRESERVED},
    {OPEN, "Map across two adjacent reservations", "refused", across_reservations, 0},
    {OPEN, "Set access across two adjacent reservations", "refused", across_reservations, 1},
    {RULE, "Set access on several whole mappings of mixed sizes", "accepted", one_call, GRANT_MIXED},
    {OPEN, "Set access on part of a mapping", "refused", one_call, GRANT_PART},
    {RULE, "Set host access on device pages", "refused", one_call, GRANT_HOST},
    {RULE, "Use a mapping with no access set", "faults", ungranted, 0},
    {RULE, "Use a handle's second mapping, with access set on its first", "faults", ungranted, 1},
    {RULE, "Across pages of equal and mixed sizes, async and not: memsets", "works", across_pages, MEMSET},
    {RULE, "The same for copies within the device", "works", across_pages, DEVICE_TO_DEVICE},
    {RULE, "The same for copies from pageable and pinned host memory", "works", across_pages, HOST_TO_DEVICE},
    {RULE, "The same for copies to pageable and pinned host memory", "works", across_pages, DEVICE_TO_HOST},
    {RULE, "Unmap part of a mapping", "refused", one_call, UNMAP_PART},
    {RULE, "Unmap several adjacent mappings of one size", "accepted", one_call, UNMAP_SEVERAL},
    {OPEN, "Unmap adjacent mappings of mixed sizes", "refused", one_call, UNMAP_MIXED},
    {OPEN, "Unmap across a hole", "refused", one_call, UNMAP_HOLE},
    {OPEN, "Unmap under work that will use the mapping", "stopped", unmap_under_work, 0},
    {RULE, "Are two mappings of a handle coherent between ordered kernels?", "yes", aliases, 0},
    {RULE, "Does work on one mapping survive the unmapping of the other?", "yes", unmap_one_alias, 0},
    {RULE, "Use a mapping after its handle is released", "works", use_after_release, 0},
    {RULE, "Does released memory come back only when it is unmapped?", "yes", memory_returns, 0},
    {RULE, "Reserve, create, map, grant and undo them with no context current", "accepted", no_context, 0},
    {RULE, "A peer uses a mapping after only cuCtxEnablePeerAccess", "faults", peer, 0},
    {RULE, "A peer uses a mapping after cuMemSetAccess", "works", peer, 1},
    {RULE, "Get an IPC handle of a mapping", "refused", one_call, IPC},
    {RULE, "Export a handle that was not created for it", "refused", one_call, EXPORT},
    {OPEN, "Create, map and grant with the RDMA flag, where it is advertised", "accepted", rdma, 0},
    {RULE, "Is cuMemAlloc memory 512-byte aligned?", "yes", plain_alignment, 0},
    {0},
};
