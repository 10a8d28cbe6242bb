/* Blocks bound to their stream: one is freed while a side stream, unknown to the pool, has yet to read it. */
#include "contract.h"

enum { SEED = 1, SIDE_MS = 300 };

static CUdeviceptr take_bound(size_t size, CUstream on) {
    return take_with((pool_options_t){.flags = POOL_FLAG_STREAM_BOUND}, size, on);
}

/* Frees filled blocks on `home` with a late check of each on a new stream, and gives that stream. */
static CUstream free_under_a_side_read(CUstream home, const CUdeviceptr *blocks, size_t count) {
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
    for (size_t index = 0; index < count; index++) fill(home, blocks[index], BLOCK, SEED + index);
    wait_for(side, home);
    /* With their own stream idle, the blocks look unused to a pool that watches only that one. */
    MUST(cuStreamSynchronize(home));
    spin(side, SIDE_MS);
    for (size_t index = 0; index < count; index++) verify(side, blocks[index], BLOCK, SEED + index);
    for (size_t index = 0; index < count; index++) give(blocks[index], home);
    return side;
}

static void own_stream(void) {
    CUstream home = stream();
    CUdeviceptr block = take_bound(BLOCK, home);
    CUstream side = free_under_a_side_read(home, &block, 1);
    wait_for(home, side);
    CHECK(take_bound(BLOCK, home) == block);
    use_now(home, block, BLOCK);
    CHECK(is_pending(cuStreamQuery(side)) && stats().host_stalls == 0);
}

static void to_a_third_stream(CUdeviceptr (*take_block)(size_t, CUstream)) {
    CUstream home = stream(), third = stream();
    POOL(pool_set_limit(0, BLOCK));
    CUdeviceptr block = take_block(BLOCK, home);
    CUstream side = free_under_a_side_read(home, &block, 1);
    note_overlap(side);
    use_now(third, take_block(BLOCK, third), BLOCK);
    wait_for(home, side);
}

static void third_stream(void) { to_a_third_stream(take_bound); }

static void control(void) { to_a_third_stream(take); }

static void trim(void) {
    CUstream home = stream();
    CUdeviceptr block = take_bound(BLOCK, home);
    CUstream side = free_under_a_side_read(home, &block, 1);
    note_overlap(side);
    POOL(pool_trim(0, 0));
    CHECK(stats().held_bytes == 0 && !is_pending(cuStreamQuery(side)));
    wait_for(home, side);
}

/* The side stream reads through the old addresses, which must stay mapped until it has. */
static void moves(void) {
    CUstream home = stream();
    CUdeviceptr freed[3];
    need_moves();
    POOL(pool_set_limit(0, 5 * BLOCK));
    for (size_t index = 0; index < COUNT(freed); index++) {
        if (index > 0) take_bound(BLOCK, home);
        freed[index] = take_bound(BLOCK, home);
    }
    CUstream side = free_under_a_side_read(home, freed, COUNT(freed));
    CUdeviceptr large = take_bound(2 * BLOCK, home);
    CHECK(stats().moves > 0);
    note_overlap(side);
    /* Old addresses are unmapped in later calls, so make some while `home` still looks idle. */
    CHECK(pool_malloc(2 * BLOCK, home) == NULL);
    POOL(pool_trim(0, 0));
    wait_for(home, side);
    use_now(home, large, 2 * BLOCK);
}

const struct check bound_checks[] = {
    {"control-a-side-read-needs-a-bound-block", control, ORDINARY | CONTROL},
    {"a-side-read-then-reuse-on-its-own-stream", own_stream, ORDINARY},
    {"a-side-read-then-a-third-stream", third_stream, BOTH},
    {"a-side-read-then-a-trim", trim, BOTH},
    {"a-side-read-then-a-move", moves, BOTH},
    {0},
};
