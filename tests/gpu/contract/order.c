/* Stream order. A limit leaves the pool no choice but to reuse memory that still has work on it. */
#include <pthread.h>
#include <stdlib.h>

#include "contract.h"

static void control(void) {
    CUstream first = stream(), second = stream();
    CUdeviceptr block = take(BLOCK, first);
    CUevent filled;
    fill(first, block, BLOCK, 1);
    filled = mark(first);
    spin(first, 500);
    verify(first, block, BLOCK, 1);
    MUST(cuStreamWaitEvent(second, filled, 0));
    fill(second, block, BLOCK, 2);
}

/* Leaves the only memory that the limit allows free, with late work on it. */
static void free_all_late(CUstream late) {
    POOL(pool_set_limit(0, BLOCK));
    CUdeviceptr block = take(BLOCK, late);
    use_late(late, block, BLOCK);
    give(block, late);
}

static void same_stream(void) {
    CUstream only = stream();
    free_all_late(only);
    use_now(only, take(BLOCK, only), BLOCK);
    CHECK(is_pending(cuStreamQuery(only)) && stats().stream_waits == 0 && stats().host_stalls == 0);
}

static void other_stream(void) {
    CUstream late = stream(), eager = stream();
    free_all_late(late);
    use_now(eager, take(BLOCK, eager), BLOCK);
    note_overlap(late);
}

static void third_stream(void) {
    CUstream late = stream(), second = stream(), third = stream();
    free_all_late(late);
    use_now(second, take(BLOCK / 2, second), BLOCK / 2);
    use_now(third, take(BLOCK / 2, third), BLOCK / 2);
    note_overlap(late);
}

static void two_streams_then_a_third(void) {
    CUstream late[] = {stream(), stream()}, third = stream();
    POOL(pool_set_limit(0, 2 * BLOCK));
    CUdeviceptr blocks[] = {take(BLOCK, late[0]), take(BLOCK, late[1])};
    for (int index = 0; index < 2; index++) {
        use_late(late[index], blocks[index], BLOCK);
        give(blocks[index], late[index]);
    }
    use_now(third, take(2 * BLOCK, third), 2 * BLOCK);
    note_overlap(late[1]);
}

static void recorded_stream(void) {
    CUstream owner = stream(), late = stream();
    POOL(pool_set_limit(0, BLOCK));
    CUdeviceptr block = take(BLOCK, owner);
    MUST(cuStreamWaitEvent(late, mark(owner), 0));
    POOL(pool_record_stream((void *)block, late));
    use_late(late, block, BLOCK);
    give(block, owner);
    use_now(owner, take(BLOCK, owner), BLOCK);
    note_overlap(late);
}

static void destroyed_stream(void) {
    POOL(pool_set_limit(0, 4 * MIB));
    for (uint32_t round = 0; round < 50; round++) {
        CUstream brief = stream();
        CUdeviceptr block = take(4 * MIB, brief);
        fill(brief, block, 4 * MIB, round);
        spin(brief, 5);
        verify(brief, block, 4 * MIB, round);
        give(block, brief);
        drop_stream(brief);
    }
}

static void legacy_stream(void) {
    CUstream late = new_stream(CU_STREAM_DEFAULT), eager = stream();
    POOL(pool_set_limit(0, BLOCK));
    CUdeviceptr block = take(BLOCK, NULL);
    use_late(late, block, BLOCK);
    give(block, NULL);
    use_now(eager, take(BLOCK, eager), BLOCK);
    note_overlap(late);
}

static void *take_on_own_stream(UNUSED void *argument) {
    use_device(0);
    use_now(CU_STREAM_PER_THREAD, take(BLOCK, CU_STREAM_PER_THREAD), BLOCK);
    return NULL;
}

static void per_thread_streams(void) {
    free_all_late(CU_STREAM_PER_THREAD);
    on_another_thread(take_on_own_stream, NULL);
}

static void sync_malloc(void) {
    free_all_late(NULL);
    CUdeviceptr block = (uintptr_t)pool_malloc_sync(BLOCK);
    CHECK(block != 0);
    use_now(stream(), block, BLOCK);
}

static void sync_free(void) {
    CUstream late = stream();
    void *block = pool_malloc_sync(BLOCK);
    CHECK(block != NULL);
    use_late(late, (uintptr_t)block, BLOCK);
    POOL(pool_free_sync(block));
    CHECK(!is_pending(cuStreamQuery(late)));
}

enum { THREADS = 4, SLOTS = 6, STEPS = 300 };

static void *random_work(void *argument) {
    unsigned random = (unsigned)(uintptr_t)argument;
    struct { CUdeviceptr block; size_t size; uint32_t seed; int owner; } slots[SLOTS] = {0};
    use_device(0);
    CUstream streams[] = {stream(), stream()};
    for (uint32_t step = 0; step < STEPS; step++) {
        __typeof__(*slots) *slot = &slots[rand_r(&random) % SLOTS];
        int chosen = rand_r(&random) % 2;
        CUstream on = streams[chosen];
        if (!slot->block) {
            size_t size = 4 * (1 + (size_t)rand_r(&random) % (rand_r(&random) % 2 ? MIB / 16 : MIB));
            *slot = (__typeof__(*slot)){take(size, on), size, (uint32_t)(uintptr_t)argument * STEPS + step, chosen};
            fill(on, slot->block, size, slot->seed);
            continue;
        }
        CUevent filled = mark(streams[slot->owner]);
        MUST(cuStreamWaitEvent(on, filled, 0));
        MUST(cuEventDestroy(filled));
        spin(on, 1);
        verify(on, slot->block, slot->size, slot->seed);
        give(slot->block, on);
        slot->block = 0;
        if (rand_r(&random) % 64 == 0) POOL(pool_trim(0, 0));
    }
    return NULL;
}

static void threads(void) {
    pthread_t threads[THREADS];
    POOL(pool_set_limit(0, 4 * BLOCK));
    for (uintptr_t index = 0; index < THREADS; index++) MUST(pthread_create(&threads[index], NULL, random_work, (void *)index));
    for (int index = 0; index < THREADS; index++) MUST(pthread_join(threads[index], NULL));
}

const struct check order_checks[] = {
    {"control-a-missing-wait-is-noticed", control, ORDINARY | CONTROL},
    {"reuse-on-one-stream-does-not-wait", same_stream, BOTH},
    {"reuse-on-another-stream", other_stream, BOTH},
    {"the-rest-of-a-block-on-a-third-stream", third_stream, BOTH},
    {"two-busy-streams-then-all-on-a-third", two_streams_then_a_third, BOTH},
    {"a-recorded-stream", recorded_stream, BOTH},
    {"destroyed-streams", destroyed_stream, BOTH},
    {"a-free-on-the-legacy-stream", legacy_stream, ORDINARY},
    {"per-thread-streams", per_thread_streams, ORDINARY},
    {"a-sync-malloc-is-safe-on-any-stream", sync_malloc, ORDINARY},
    {"a-sync-free-waits-for-the-device", sync_free, ORDINARY},
    {"random-work-on-four-threads", threads, BOTH},
    {0},
};
