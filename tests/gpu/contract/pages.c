/* Moving and releasing pages, the kinds, and peers. */
#include <stdio.h>

#include "contract.h"

/* Fills the limit and frees every other block under late work. Gives a block that needs the holes. */
static CUdeviceptr take_across_holes(CUstream late, CUstream taker, CUdeviceptr blocks[static 5]) {
    need_moves();
    POOL(pool_set_limit(0, 5 * BLOCK));
    for (uint32_t index = 0; index < 5; index++) {
        blocks[index] = take(BLOCK, late);
        fill(late, blocks[index], BLOCK, index);
    }
    spin(late, 300);
    for (uint32_t index = 0; index < 5; index += 2) {
        verify(late, blocks[index], BLOCK, index);
        give(blocks[index], late);
    }
    CUdeviceptr large = take(2 * BLOCK, taker);
    CHECK(stats().moves > 0);
    return large;
}

static void moves(CUstream late, CUstream taker) {
    CUdeviceptr blocks[5];
    use_now(taker, take_across_holes(late, taker, blocks), 2 * BLOCK);
    note_overlap(late);
    MUST(cuStreamWaitEvent(late, mark(taker), 0));
    for (uint32_t index = 1; index < 5; index += 2) verify(late, blocks[index], BLOCK, index);
}

static void moves_on_one_stream(void) {
    CUstream only = stream();
    moves(only, only);
}

static void moves_across_streams(void) { moves(stream(), stream()); }

static void trim(void) {
    CUstream late = stream();
    CUdeviceptr block = take(BLOCK, late);
    use_late(late, block, BLOCK);
    give(block, late);
    POOL(pool_trim(0, 0));
    CHECK(stats().held_bytes == 0);
}

/* Only the ends of each block are used: the stand-in keeps touched bytes in the host's memory. */
static void full_device(void) {
    enum { PARTS = 16, END = 4096 };
    size_t before, after, total;
    CUdeviceptr blocks[2 * PARTS];
    CUstream only = stream();
    need_moves();
    MUST(cuMemGetInfo(&before, &total));
    size_t size = before / PARTS / END * END - END;
    uint32_t count = 0;
    for (; count < COUNT(blocks) && (blocks[count] = (uintptr_t)pool_malloc(size, only)); count++) {
        fill(only, blocks[count], END, count);
        fill(only, blocks[count] + size - END, END, count);
    }
    CHECK(pool_last_status() == POOL_ERROR_OUT_OF_MEMORY && count >= PARTS - 1);
    for (uint32_t index = 0; index < count; index += 2) give(blocks[index], only);

    CUdeviceptr large = take(6 * size, only);
    for (size_t offset = 0; offset + END <= 6 * size; offset += 24 * MIB) use_now(only, large + offset, END);
    give(large, only);
    for (uint32_t index = 1; index < count; index += 2) {
        verify(only, blocks[index], END, index);
        verify(only, blocks[index] + size - END, END, index);
        give(blocks[index], only);
    }
    POOL(pool_trim(0, 0));
    MUST(cuMemGetInfo(&after, &total));
    CHECK(stats().held_bytes == 0 && after + size / 2 > before);
    printf("%u blocks of %zu MiB, then %llu moves\n", count, size / MIB, (unsigned long long)stats().moves);
}

static void alignment(void) {
    CUstream only = stream();
    for (uint64_t alignment = 1024; alignment <= 16 * MIB; alignment *= 4) {
        take(512, only);
        CUdeviceptr block = take_with((pool_options_t){.alignment = alignment}, 4096, only);
        CHECK(block % alignment == 0);
        use_now(only, block, 4096);
    }
}

/* Late work on a block of this kind, then the same size on another stream. */
static CUdeviceptr reuse_kind(pool_kind_t kind, CUstream eager) {
    CUstream late = stream();
    POOL(pool_set_limit(0, BLOCK));
    CUdeviceptr block = take_with((pool_options_t){.kind = kind}, BLOCK, late);
    use_late(late, block, BLOCK);
    give(block, late);
    block = take_with((pool_options_t){.kind = kind}, BLOCK, eager);
    use_now(eager, block, BLOCK);
    return block;
}

static void managed(void) {
    /* Both blocks, in case the limit does not hold. */
    need_managed(2 * BLOCK);
    CUstream eager = stream();
    CUdeviceptr block = reuse_kind(POOL_KIND_MANAGED, eager);
    fill(eager, block, BLOCK, 0);
    MUST(cuCtxSynchronize());
    for (uint32_t word = 0; word < BLOCK / 4; word += 1021) CHECK(((uint32_t *)block)[word] == word);
}

static void fixed(void) {
    CUipcMemHandle handle;
    MUST(cuIpcGetMemHandle(&handle, reuse_kind(POOL_KIND_FIXED, stream())));
}

static void peer(void) {
    need_peer();
    CUstream home = stream();
    CUdeviceptr blocks[5], early = take(4096, home);
    POOL(pool_enable_peer(0, 1));
    use_device(1);
    CUstream away = stream();
    use_late(away, early, 4096);
    give(early, away);
    CHECK(wrong_words() == 0);

    use_device(0);
    POOL(pool_trim(0, 0));
    CUdeviceptr moved = take_across_holes(home, home, blocks);
    MUST(cuStreamWaitEvent(away, mark(home), 0));
    use_device(1);
    use_late(away, moved, 2 * BLOCK);
    give(moved, away);
    use_device(0);
    use_now(home, take(2 * BLOCK, home), 2 * BLOCK);
    use_device(1);
    CHECK(wrong_words() == 0);
    use_device(0);
}

const struct check page_checks[] = {
    {"pages-move-under-work-on-one-stream", moves_on_one_stream, BOTH},
    {"pages-move-under-work-across-streams", moves_across_streams, BOTH},
    {"a-trim-under-work", trim, BOTH},
    {"a-full-device-with-holes", full_device, BOTH},
    {"alignment", alignment, ORDINARY},
    {"the-managed-kind", managed, BOTH},
    {"the-fixed-kind", fixed, BOTH},
    {"a-peer", peer, BOTH},
    {0},
};
