/* Memory and events that cross processes. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "child.h"
#include "conformance.h"

enum { DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, PAGES = 32 };

/* A legacy IPC handle names a whole allocation, so this is too large to be a part of one. */
#define PLAIN_SIZE (4 * MIB)

static CUmemGenericAllocationHandle exportable(size_t size) {
    CUmemAllocationProp properties = device_memory();
    CUmemGenericAllocationHandle handle;
    if (!attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) finish(SKIPPED, "no export");
    properties.requestedHandleTypes = DESCRIPTOR;
    CUresult result = cuMemCreate(&handle, size, &properties, 0);
    if (result) finish(SKIPPED, "export is advertised and refused (%d)", result);
    return handle;
}

static int export(CUmemGenericAllocationHandle handle) {
    int descriptor;
    MUST(cuMemExportToShareableHandle(&descriptor, handle, DESCRIPTOR, 0));
    return descriptor;
}

/* It closes the descriptor. */
static CUmemGenericAllocationHandle import(int descriptor) {
    CUmemGenericAllocationHandle handle;
    MUST(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)descriptor, DESCRIPTOR));
    close(descriptor);
    return handle;
}

static CUdeviceptr filled(CUdeviceptr address, size_t size, uint32_t seed) {
    fill(NULL, address, size, seed);
    MUST(cuCtxSynchronize());
    return address;
}

static _Noreturn void answer_holds(CUdeviceptr address, size_t size, uint32_t seed) {
    verify(NULL, address, size, seed);
    answer_whether(wrong_words() == 0);
}

static int open_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* What one process sends another, with a descriptor or without. */
struct parcel {
    CUipcMemHandle memory;
    CUipcEventHandle event;
    int descriptor;
};

static void transfer(int socket, struct parcel *parcel, bool is_sent) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec data = {parcel, sizeof *parcel};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (is_sent) {
        *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &parcel->descriptor, sizeof(int));
        if (!parcel->descriptor) message.msg_controllen = 0;
        MUST(sendmsg(socket, &message, 0) < 0);
    } else {
        MUST(recvmsg(socket, &message, MSG_DONTWAIT) < 0);
        memcpy(&parcel->descriptor, CMSG_DATA(rights), sizeof(int));
    }
}

enum part { OVERWRITE, EXPORT_AND_END, OPEN_TWICE, CLOSE_ONCE, QUERY_EVENT, WAIT_FOR_EVENT };

/* Sends the parcel to a new process, which plays a part and ends. Gives its answer, and any parcel that it sent. */
static const char *with_peer(enum part part, struct parcel *parcel) {
    static struct outcome outcome;
    char number[16], setting[32];
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    transfer(ends[0], parcel, true);
    snprintf(number, sizeof number, "%d", part);
    snprintf(setting, sizeof setting, "PEER_SOCKET=%d", ends[1]);
    outcome = run_child("peer", number, (char *const[]){setting, NULL});
    if (outcome.status) finish(1, "the second process failed: %s", outcome.line);
    if (part == EXPORT_AND_END) transfer(ends[0], parcel, false);
    return outcome.line;
}

static CUdeviceptr open_memory(const struct parcel *parcel) {
    CUdeviceptr address;
    MUST(cuIpcOpenMemHandle(&address, parcel->memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    return address;
}

void play_peer(int part) {
    const char *socket = getenv("PEER_SOCKET");
    struct parcel parcel = {0};
    CUdeviceptr address;
    CUevent event;
    if (!socket) finish(2, "only a question starts a peer");
    use_device(0);
    transfer(atoi(socket), &parcel, false);
    switch (part) {
    case OVERWRITE:
        address = usable_mapping(import(parcel.descriptor), granule());
        verify(NULL, address, granule(), 1);
        filled(address, granule(), wrong_words() ? 3 : 2);
        answer("done");
    case EXPORT_AND_END: {
        CUmemGenericAllocationHandle handle = exportable(granule());
        filled(usable_mapping(handle, granule()), granule(), 2);
        parcel.descriptor = export(handle);
        transfer(atoi(socket), &parcel, true);
        answer("done");
    }
    case OPEN_TWICE: answer_whether(open_memory(&parcel) == open_memory(&parcel));
    case CLOSE_ONCE:
        address = open_memory(&parcel);
        MUST(cuIpcCloseMemHandle(open_memory(&parcel)));
        answer_holds(address, PLAIN_SIZE, 1);
    default:
        MUST(cuIpcOpenEventHandle(&event, parcel.event));
        if (part == QUERY_EVENT) answer_whether(is_pending(cuEventQuery(event)));
        address = open_memory(&parcel);
        MUST(cuStreamWaitEvent(NULL, event, 0));
        answer_holds(address, PLAIN_SIZE, 2);
    }
}

static void both_ways(UNUSED int variant) {
    CUmemGenericAllocationHandle handle = exportable(granule());
    CUdeviceptr address = filled(usable_mapping(handle, granule()), granule(), 1);
    with_peer(OVERWRITE, &(struct parcel){.descriptor = export(handle)});
    answer_holds(address, granule(), 2);
}

static void exporter_ends(UNUSED int variant) {
    struct parcel parcel = {0};
    MUST(cuMemRelease(exportable(granule())));
    with_peer(EXPORT_AND_END, &parcel);
    answer_holds(usable_mapping(import(parcel.descriptor), granule()), granule(), 2);
}

enum own_import { SAME_BYTES, AFTER_RELEASE, MAP_PART, EXPORT_AGAIN, TAKES_MEMORY, SAME_DEVICE };

static void own_import(int question) {
    size_t size = PAGES * granule(), before, after, total;
    CUmemGenericAllocationHandle handle = exportable(size);
    CUdeviceptr address = filled(usable_mapping(handle, size), size, 1);
    CUmemAllocationProp properties;
    int descriptor = export(handle);
    if (question == AFTER_RELEASE) {
        MUST(cuMemUnmap(address, size));
        MUST(cuMemRelease(handle));
    }
    MUST(cuMemGetInfo(&before, &total));
    handle = import(descriptor);
    switch (question) {
    case MAP_PART: answer_call(cuMemMap(reserve(size), granule(), 0, handle, 0));
    case EXPORT_AGAIN: answer_call(cuMemExportToShareableHandle(&descriptor, handle, DESCRIPTOR, 0));
    case TAKES_MEMORY:
        usable_mapping(handle, size);
        MUST(cuMemGetInfo(&after, &total));
        answer_whether(after + size / 2 < before);
    case SAME_DEVICE:
        MUST(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
        answer_whether(properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties.location.id == 0);
    default: answer_holds(usable_mapping(handle, size), size, 1);
    }
}

static void not_a_handle(UNUSED int variant) {
    CUmemGenericAllocationHandle handle;
    answer_call(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)open("/dev/null", O_RDWR), DESCRIPTOR));
}

static void closes_on_exec(UNUSED int variant) {
    answer_whether(fcntl(export(exportable(granule())), F_GETFD) & FD_CLOEXEC);
}

static void descriptors_grow(UNUSED int variant) {
    int before = 0;
    /* The first round may open what the driver needs once. */
    for (int page = 0; page <= PAGES; page++) {
        CUmemGenericAllocationHandle handle = exportable(granule());
        usable_mapping(import(export(handle)), granule());
        usable_mapping(import(export(handle)), granule());
        if (page == 0) before = open_descriptors();
    }
    answer_whether(open_descriptors() - before >= PAGES);
}

static CUevent event_with(unsigned flags) {
    CUevent event;
    MUST(cuEventCreate(&event, flags));
    return event;
}

static void legacy(int part) {
    struct parcel parcel = {0};
    CUdeviceptr address;
    MUST(cuMemAlloc(&address, PLAIN_SIZE));
    MUST(cuIpcGetMemHandle(&parcel.memory, filled(address, PLAIN_SIZE, 1)));
    if (part == QUERY_EVENT || part == WAIT_FOR_EVENT) {
        CUevent event = event_with(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
        MUST(cuIpcGetEventHandle(&parcel.event, event));
        /* Long enough for the second process to start CUDA. */
        spin(NULL, 10 * LONG_MS);
        fill(NULL, address, PLAIN_SIZE, 2);
        MUST(cuEventRecord(event, NULL));
    }
    answer("%s", with_peer(part, &parcel));
}

enum misuse { OWN_MEMORY, OWN_EVENT, TIMED_EVENT, ORDINARY_EVENT };

static void misuse(int call) {
    struct parcel parcel;
    CUdeviceptr address;
    CUevent event;
    switch ((enum misuse)call) {
    case OWN_MEMORY:
        MUST(cuMemAlloc(&address, PLAIN_SIZE));
        MUST(cuIpcGetMemHandle(&parcel.memory, address));
        answer_call(cuIpcOpenMemHandle(&address, parcel.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    case OWN_EVENT:
        MUST(cuIpcGetEventHandle(&parcel.event, event_with(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING)));
        answer_call(cuIpcOpenEventHandle(&event, parcel.event));
    case TIMED_EVENT: answer_call(cuEventCreate(&event, CU_EVENT_INTERPROCESS));
    case ORDINARY_EVENT: answer_call(cuIpcGetEventHandle(&parcel.event, event_with(CU_EVENT_DISABLE_TIMING)));
    }
}

static void uuids_differ(UNUSED int variant) {
    CUuuid first, second;
    MUST(cuDeviceGetUuid(&first, 0));
    if (cuDeviceGetUuid(&second, 1)) finish(SKIPPED, "one device");
    answer_whether(memcmp(&first, &second, sizeof first) != 0);
}

const struct question sharing_questions[] = {
    {RULE, "Do bytes go both ways through a descriptor sent over a socket?", "yes", both_ways, 0},
    {RULE, "Does a descriptor keep the bytes after its exporter ends?", "yes", exporter_ends, 0},
    {RULE, "Does a descriptor keep the bytes after their handle is released?", "yes", own_import, AFTER_RELEASE},
    {RULE, "Does an import in the exporting process have the same bytes?", "yes", own_import, SAME_BYTES},
    {RULE, "Do an import's properties name the exporter's device?", "yes", own_import, SAME_DEVICE},
    {RULE, "Does an import take more of the device's memory?", "no", own_import, TAKES_MEMORY},
    {RULE, "Map part of an imported handle", "refused", own_import, MAP_PART},
    {OPEN, "Export an imported handle", "refused", own_import, EXPORT_AGAIN},
    {RULE, "Import a descriptor that is no exported handle", "refused", not_a_handle, 0},
    {OPEN, "Is an exported descriptor closed on exec?", "no", closes_on_exec, 0},
    {RULE, "Does each exported or imported handle hold a descriptor?", "no", descriptors_grow, 0},
    {RULE, "Does a legacy IPC handle that is opened twice give one address?", "yes", legacy, OPEN_TWICE},
    {RULE, "Does it keep its bytes after the first of two closes?", "yes", legacy, CLOSE_ONCE},
    {OPEN, "Open a legacy IPC handle in the process that made it", "refused", misuse, OWN_MEMORY},
    {RULE, "Create an interprocess event with timing", "refused", misuse, TIMED_EVENT},
    {RULE, "Get the IPC handle of an ordinary event", "refused", misuse, ORDINARY_EVENT},
    {OPEN, "Open an event's IPC handle in the process that made it", "refused", misuse, OWN_EVENT},
    {OPEN, "Is an opened event pending while its recorder's kernel runs?", "yes", legacy, QUERY_EVENT},
    {RULE, "Does work behind an opened event see what its recorder wrote?", "yes", legacy, WAIT_FOR_EVENT},
    {RULE, "Do two devices have different UUIDs?", "yes", uuids_differ, 0},
    {0},
};
