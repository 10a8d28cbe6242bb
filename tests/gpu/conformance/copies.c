/* Copies and memsets that cross from one page into the next, compared with a mirror on the host. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conformance.h"

/* In granules: equal neighbours, small before large, and large before small. */
static const size_t page_sizes[] = {1, 1, 12, 4, 1};

enum call { SET_BYTES, SET_WORDS, COPY_ON_DEVICE, COPY_BY_ADDRESS, FROM_PAGEABLE, FROM_PINNED, TO_PAGEABLE, TO_PINNED };

static const struct {
    enum transfer transfer;
    const char *name;
} calls[] = {
    [SET_BYTES] = {MEMSET, "D8"},
    [SET_WORDS] = {MEMSET, "D32"},
    [COPY_ON_DEVICE] = {DEVICE_TO_DEVICE, "DtoD"},
    [COPY_BY_ADDRESS] = {DEVICE_TO_DEVICE, "cuMemcpy"},
    [FROM_PAGEABLE] = {HOST_TO_DEVICE, "pageable"},
    [FROM_PINNED] = {HOST_TO_DEVICE, "pinned"},
    [TO_PAGEABLE] = {DEVICE_TO_HOST, "pageable"},
    [TO_PINNED] = {DEVICE_TO_HOST, "pinned"},
};

/* All buffers have the same size. `source`, `pageable` and `pinned` start with the bytes of `pattern`. */
struct scene {
    size_t size;
    CUdeviceptr source, target;
    unsigned char *pattern, *expected, *found, *pageable, *pinned;
    /* Calls are asynchronous on this stream, or synchronous if it is NULL. */
    CUstream stream;
};

struct range {
    size_t to, from, size;
};

/* Creates the last page first, so that neighbouring addresses are unlikely to be neighbours in memory. */
static CUdeviceptr map_pages(size_t size) {
    CUdeviceptr address = reserve(size) + size;
    for (size_t index = COUNT(page_sizes); index-- > 0;) {
        size_t length = page_sizes[index] * granule();
        address -= length;
        MUST(cuMemMap(address, length, 0, create(length), 0));
        MUST(grant(address, length, 0));
    }
    return address;
}

enum direction { READ, WRITE };

/* Crosses no boundary, so it does not depend on the answer. */
static void copy_each_page(enum direction direction, CUdeviceptr device, unsigned char *host) {
    for (size_t index = 0, offset = 0; index < COUNT(page_sizes); index++) {
        size_t length = page_sizes[index] * granule();
        if (direction == WRITE) MUST(cuMemcpyHtoD(device + offset, host + offset, length));
        else MUST(cuMemcpyDtoH(host + offset, device + offset, length));
        offset += length;
    }
    MUST(cuCtxSynchronize());
}

static struct scene new_scene(void) {
    struct scene scene = {0};
    for (size_t index = 0; index < COUNT(page_sizes); index++) scene.size += page_sizes[index] * granule();
    scene.source = map_pages(scene.size);
    scene.target = map_pages(scene.size);
    scene.pattern = malloc(4 * scene.size);
    if (!scene.pattern) finish(1, "the host is out of memory");
    scene.expected = scene.pattern + scene.size;
    scene.found = scene.expected + scene.size;
    scene.pageable = scene.found + scene.size;
    MUST(cuMemAllocHost((void **)&scene.pinned, scene.size));
    for (size_t index = 0; index < scene.size; index++) scene.pattern[index] = (index * 0x9e3779b97f4a7c15u) >> 56;
    memcpy(scene.pageable, scene.pattern, scene.size);
    memcpy(scene.pinned, scene.pattern, scene.size);
    copy_each_page(WRITE, scene.source, scene.pattern);
    return scene;
}

static CUresult make_call(const struct scene *scene, enum call call, struct range range, unsigned char value) {
    CUdeviceptr to = scene->target + range.to, from = scene->source + range.from;
    unsigned char *host = call == FROM_PINNED || call == TO_PINNED ? scene->pinned : scene->pageable;
    unsigned word = value * 0x01010101u;
    size_t size = range.size;
    CUstream on = scene->stream;
    switch (call) {
    case SET_BYTES: return on ? cuMemsetD8Async(to, value, size, on) : cuMemsetD8(to, value, size);
    case SET_WORDS: return on ? cuMemsetD32Async(to, word, size / 4, on) : cuMemsetD32(to, word, size / 4);
    case COPY_ON_DEVICE: return on ? cuMemcpyDtoDAsync(to, from, size, on) : cuMemcpyDtoD(to, from, size);
    case COPY_BY_ADDRESS: return on ? cuMemcpyAsync(to, from, size, on) : cuMemcpy(to, from, size);
    case FROM_PAGEABLE:
    case FROM_PINNED:
        host += range.from;
        return on ? cuMemcpyHtoDAsync(to, host, size, on) : cuMemcpyHtoD(to, host, size);
    case TO_PAGEABLE:
    case TO_PINNED:
        host += range.to;
        return on ? cuMemcpyDtoHAsync(host, from, size, on) : cuMemcpyDtoH(host, from, size);
    }
    finish(1, "no such call");
}

/* Makes the call on each range, starting from zeros. Gives what went wrong, or NULL. */
static const char *try_call(struct scene *scene, enum call call, const struct range *ranges, size_t count) {
    unsigned char *found = call == TO_PINNED ? scene->pinned : call == TO_PAGEABLE ? scene->pageable : scene->found;
    memset(scene->expected, 0, scene->size);
    memset(found, 0, scene->size);
    copy_each_page(WRITE, scene->target, scene->expected);
    for (size_t index = 0; index < count; index++) {
        struct range range = ranges[index];
        if (call == SET_WORDS) range = (struct range){.to = range.to / 4 * 4, .size = range.size / 4 * 4};
        CUresult result = make_call(scene, call, range, 1 + index), fault = cuCtxSynchronize();
        if (fault) answer("faults (%s, %d)", calls[call].name, fault);
        if (result) return "is refused";
        if (calls[call].transfer == MEMSET) memset(scene->expected + range.to, 1 + index, range.size);
        else memcpy(scene->expected + range.to, scene->pattern + range.from, range.size);
    }
    if (found == scene->found) copy_each_page(READ, scene->target, found);
    return memcmp(found, scene->expected, scene->size) ? "gives wrong bytes" : NULL;
}

void across_pages(int transfer) {
    struct scene scene = new_scene();
    /* One range over all the pages, whose two sides meet their boundaries far apart, then a short one on each. */
    struct range ranges[COUNT(page_sizes)] = {{1001, granule() / 2, scene.size - granule() - 2}};
    for (size_t index = 1, boundary = 0; index < COUNT(ranges); index++) {
        boundary += page_sizes[index - 1] * granule();
        ranges[index] = (struct range){boundary - 37, boundary - 70, 101};
    }

    CUstream streams[] = {NULL, new_stream(CU_STREAM_NON_BLOCKING)};
    int failures = 0;
    for (size_t call = 0; call < COUNT(calls); call++) {
        if (calls[call].transfer != (enum transfer)transfer) continue;
        for (size_t index = 0; index < COUNT(streams); index++) {
            scene.stream = streams[index];
            const char *failure = try_call(&scene, call, ranges, COUNT(ranges));
            if (failure) printf("%s%s%s %s", failures++ ? "; " : "", index ? "async " : "", calls[call].name, failure);
        }
    }
    answer("%s", failures ? "" : "works");
}
