/* Captures and replays. */
#include <stdio.h>
#include <unistd.h>

#include "contract.h"

static CUstream capturing(unsigned flags) {
    CUstream captured = new_stream(flags);
    MUST(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    return captured;
}

static CUgraphExec instantiate(CUstream captured) {
    CUgraph graph;
    CUgraphExec executable;
    MUST(cuStreamEndCapture(captured, &graph));
    MUST(cuGraphInstantiate(&executable, graph, 0));
    MUST(cuGraphDestroy(graph));
    return executable;
}

/* The driver tells of a graph's end on a thread of its own, some time later. */
static void check_all_comes_back(void) {
    MUST(cuCtxSynchronize());
    for (int tries = 0; tries < 500 && stats().held_bytes > 0; tries++) {
        POOL(pool_trim(0, 0));
        usleep(10000);
    }
    CHECK(stats().held_bytes == 0);
}

static void scratch(CUstream on, size_t size) {
    CUdeviceptr block = take(size, on);
    use_late(on, block, size);
    give(block, on);
}

static void replays(void) {
    CUstream other = stream(), captured = capturing(CU_STREAM_NON_BLOCKING);
    scratch(captured, BLOCK);
    CUgraphExec executable = instantiate(captured);
    for (int round = 0; round < 2; round++) {
        POOL(pool_trim(0, 0));
        MUST(cuGraphLaunch(executable, captured));
        /* The last launch outlives its executable. */
        if (round == 1) MUST(cuGraphExecDestroy(executable));
        scratch(other, BLOCK);
    }
    check_all_comes_back();
}

static void fork_and_join(void) {
    CUstream branch = new_stream(CU_STREAM_NON_BLOCKING), captured = capturing(CU_STREAM_NON_BLOCKING);
    MUST(cuStreamWaitEvent(branch, mark(captured), 0));
    scratch(captured, 8 * MIB);
    scratch(branch, 8 * MIB);
    MUST(cuStreamWaitEvent(captured, mark(branch), 0));
    MUST(cuGraphLaunch(instantiate(captured), captured));
}

static void handle_comes_back(void) {
    CUstream branches[2], captured = capturing(CU_STREAM_NON_BLOCKING);
    CUevent joins[2];
    CUdeviceptr blocks[2];
    for (int index = 0; index < 2; index++) {
        CUstream branch = branches[index] = new_stream(CU_STREAM_NON_BLOCKING);
        MUST(cuStreamWaitEvent(branch, mark(captured), 0));
        blocks[index] = take(8 * MIB, branch);
        use_late(branch, blocks[index], 8 * MIB);
        give(blocks[index], branch);
        joins[index] = mark(branch);
        if (cuStreamDestroy(branch)) finish(SKIPPED, "a stream cannot be destroyed inside a capture");
    }
    CHECK(blocks[0] != blocks[1]);
    for (int index = 0; index < 2; index++) MUST(cuStreamWaitEvent(captured, joins[index], 0));
    MUST(cuGraphLaunch(instantiate(captured), captured));
    puts(branches[0] == branches[1] ? "the handle came back" : "the handle did not come back");
}

static void reuse_in_a_capture(void) {
    CUstream captured = capturing(CU_STREAM_NON_BLOCKING);
    for (int round = 0; round < 3; round++) scratch(captured, BLOCK);
    CHECK(stats().held_bytes < 2 * BLOCK);
    MUST(cuGraphLaunch(instantiate(captured), captured));
}

static void older_input(void) {
    CUstream captured = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr input = take(8 * MIB, captured);
    fill(captured, input, 8 * MIB, 1);
    MUST(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    verify(captured, input, 8 * MIB, 1);
    give(input, captured);
    scratch(captured, 8 * MIB);
    CUgraphExec executable = instantiate(captured);
    for (int round = 0; round < 2; round++) {
        MUST(cuGraphLaunch(executable, captured));
        scratch(captured, 8 * MIB);
    }
}

/* A server with streams and a graph for each request, and room for one input. It neither waits nor trims. */
static void older_input_freed_on_a_fork(void) {
    POOL(pool_set_limit(0, BLOCK));
    for (uint32_t request = 0; request < 8; request++) {
        CUstream origin = new_stream(CU_STREAM_NON_BLOCKING), fork = new_stream(CU_STREAM_NON_BLOCKING);
        CUdeviceptr input = take(BLOCK, origin);
        fill(origin, input, BLOCK, request);
        spin(origin, 50);
        verify(origin, input, BLOCK, request);
        MUST(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
        wait_for(fork, origin);
        spin(fork, 50);
        verify(fork, input, BLOCK, request);
        give(input, fork);
        wait_for(origin, fork);
        CUgraphExec executable = instantiate(origin);
        /* Without a launch, only the check from before the capture still needs the input. */
        if (request % 2) MUST(cuGraphLaunch(executable, origin));
        MUST(cuGraphExecDestroy(executable));
        MUST(cuStreamDestroy(fork));
        MUST(cuStreamDestroy(origin));
    }
}

static void *press_the_pool(void *other) {
    use_device(0);
    scratch(other, BLOCK);
    CHECK(pool_malloc(4 * BLOCK, other) == NULL);
    POOL(pool_trim(0, 0));
    return NULL;
}

static void survives(void) {
    CUstream other = stream();
    POOL(pool_set_limit(0, 3 * BLOCK));
    CUdeviceptr on_legacy = take(4096, NULL);
    CUstream captured = capturing(CU_STREAM_DEFAULT);
    scratch(captured, BLOCK / 2);
    give(on_legacy, NULL);
    CHECK(pool_malloc(3 * BLOCK, captured) == NULL && pool_last_status() == POOL_ERROR_OUT_OF_MEMORY);
    press_the_pool(other);
    on_another_thread(press_the_pool, other);
    MUST(cuGraphLaunch(instantiate(captured), captured));
}

static void failed_capture(void) {
    CUgraph graph;
    CUstream captured = capturing(CU_STREAM_NON_BLOCKING);
    CUdeviceptr block = take(BLOCK, captured);
    CHECK(cuStreamQuery(captured) != CUDA_SUCCESS);
    give(block, captured);
    CHECK(cuStreamEndCapture(captured, &graph) != CUDA_SUCCESS);
    /* The free could record no event. The next call on its stream does. */
    give(take(4096, captured), captured);
    check_all_comes_back();
}

enum { GRAPHS = 3, PARTS = 3, PART = 8 << 20 };

/* Passes a pattern through scratch of `size` into each output. The scratch lies between the outputs,
 * so it leaves holes that only a view can join. */
static CUgraphExec capture_copies(pool_heap_t heap, size_t size, uint32_t seed, CUdeviceptr outputs[PARTS]) {
    const pool_options_t options = {.heap = heap};
    CUstream captured = capturing(CU_STREAM_NON_BLOCKING);
    CUdeviceptr blocks[PARTS];
    for (int part = 0; part < PARTS; part++) {
        blocks[part] = take_with(options, size, captured);
        outputs[part] = take_with(options, PART, captured);
        fill(captured, blocks[part], size, seed + part);
    }
    for (int part = 0; part < PARTS; part++) {
        verify(captured, blocks[part], size, seed + part);
        MUST(cuMemcpyDtoDAsync(outputs[part], blocks[part], PART, captured));
        give(blocks[part], captured);
    }
    CUdeviceptr large = take_with(options, PARTS * size, captured);
    use_now(captured, large, PARTS * size);
    give(large, captured);
    return instantiate(captured);
}

/* The same graphs are captured with memory of their own and in a graph heap. Every word of every
 * output must be the pattern's in both, after trims, beside other work, and in any order of launches. */
static void graph_heap_replays(void) {
    need_moves();
    CUstream on = stream(), other = stream();
    pool_heap_t heaps[2] = {0};
    POOL(pool_graph_heap_create(0, &heaps[1]));
    CUgraphExec executables[2][GRAPHS];
    CUdeviceptr outputs[2][GRAPHS][PARTS];
    size_t held[2];
    for (int side = 0; side < 2; side++) {
        const size_t before = stats().held_bytes;
        for (int graph = 0; graph < GRAPHS; graph++) {
            executables[side][graph] = capture_copies(heaps[side], (graph + 2) * PART, 10 * graph, outputs[side][graph]);
        }
        held[side] = stats().held_bytes - before;
    }
    printf("%zu MiB in a graph heap, %zu MiB apart\n", held[1] / MIB, held[0] / MIB);
    CHECK(held[1] < held[0] * 3 / 4);
    for (int round = 0; round < 2 * GRAPHS; round++) {
        const int graph = round < GRAPHS ? round : 2 * GRAPHS - 1 - round;
        if (round == GRAPHS) POOL(pool_heap_release(heaps[1]));
        POOL(pool_trim(0, 0));
        scratch(other, BLOCK);
        for (int side = 0; side < 2; side++) {
            /* An output that the launch fails to write must not pass on the last round's bytes. */
            for (int part = 0; part < PARTS; part++) fill(on, outputs[side][graph][part], PART, 99);
            MUST(cuGraphLaunch(executables[side][graph], on));
            for (int part = 0; part < PARTS; part++) verify(on, outputs[side][graph][part], PART, 10 * graph + part);
        }
    }
    for (int side = 0; side < 2; side++) {
        for (int graph = 0; graph < GRAPHS; graph++) {
            for (int part = 0; part < PARTS; part++) give(outputs[side][graph][part], on);
            MUST(cuGraphExecDestroy(executables[side][graph]));
        }
    }
    check_all_comes_back();
}

const struct check graph_checks[] = {
    {"a-graph-keeps-its-memory-until-it-is-gone", replays, BOTH},
    {"branches-of-a-capture-share-nothing", fork_and_join, ORDINARY},
    {"a-handle-that-comes-back-is-another-branch", handle_comes_back, ORDINARY},
    {"one-stream-of-a-capture-reuses-its-memory", reuse_in_a_capture, ORDINARY},
    {"an-input-freed-in-a-capture-is-kept", older_input, ORDINARY},
    {"an-input-freed-on-a-fork-comes-back-by-itself", older_input_freed_on_a_fork, ORDINARY},
    {"a-capture-survives-trims-and-failures", survives, BOTH},
    {"a-failed-capture-loses-nothing", failed_capture, ORDINARY},
    {"graphs-that-share-a-heap-replay-bit-for-bit", graph_heap_replays, BOTH},
    {0},
};
