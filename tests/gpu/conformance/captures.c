/* What a capture tolerates, and when a graph's user object ends. */
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "conformance.h"

#pragma weak cuCtxRecordEvent

/* A variant is one call, and any of the circumstances. The capture's mode is always global. */
enum call {
    ALLOCATE, ALLOCATE_MANAGED, FREE, MEMORY_INFO, MAP_AND_UNMAP, SYNC_OTHER, QUERY_OTHER, QUERY_EVENT, SYNC_EVENT,
    FENCE_OTHER, QUERY_OWN, SYNC_OWN, QUERY_CAPTURED, WAIT_UNCAPTURED, GET_ID, GET_CONTEXT, ASK_CONTEXT,
    RECORD_LEGACY, PROBE_LEGACY, SYNC_CONTEXT, RECORD_CONTEXT
};
enum { CALL = 0xff, RELAXED = 0x100, OTHER_THREAD = 0x200, BLOCKING = 0x400, ON_FORK = 0x800 };

struct scene {
    int variant;
    CUcontext context;
    CUstream capturing, other;
    CUevent uncaptured, captured;
    CUdeviceptr block;
    CUresult result;
};

static CUresult map_and_unmap(void) {
    CUmemGenericAllocationHandle handle = create(granule());
    MUST(cuMemUnmap(usable_mapping(handle, granule()), granule()));
    return cuMemRelease(handle);
}

static CUresult make_call(struct scene *scene) {
    unsigned long long id;
    size_t bytes;
    int status;
    switch ((enum call)(scene->variant & CALL)) {
    case ALLOCATE: return cuMemAlloc(&scene->block, 32 * MIB);
    case ALLOCATE_MANAGED: return cuMemAllocManaged(&scene->block, 4 * MIB, CU_MEM_ATTACH_GLOBAL);
    case FREE: return cuMemFree(scene->block);
    case MEMORY_INFO: return cuMemGetInfo(&bytes, &bytes);
    case MAP_AND_UNMAP: return map_and_unmap();
    case SYNC_OTHER: return cuStreamSynchronize(scene->other);
    case QUERY_OTHER: return cuStreamQuery(scene->other);
    case QUERY_EVENT: return cuEventQuery(scene->uncaptured);
    case SYNC_EVENT: return cuEventSynchronize(scene->uncaptured);
    case FENCE_OTHER:
        MUST(cuStreamGetId(scene->other, &id));
        MUST(cuStreamWaitEvent(scene->other, scene->uncaptured, 0));
        return cuEventDestroy(mark(scene->other));
    case QUERY_OWN: return cuStreamQuery(scene->capturing);
    case SYNC_OWN: return cuStreamSynchronize(scene->capturing);
    case QUERY_CAPTURED: return cuEventQuery(scene->captured);
    case WAIT_UNCAPTURED: return cuStreamWaitEvent(scene->capturing, scene->uncaptured, 0);
    case GET_ID: return cuStreamGetId(scene->capturing, &id);
    case GET_CONTEXT: return cuStreamGetCtx(scene->capturing, &scene->context);
    case ASK_CONTEXT:
        MUST(cuDevicePrimaryCtxRetain(&scene->context, 0));
        MUST(cuCtxPushCurrent(scene->context));
        MUST(cuCtxGetId(scene->context, &id));
        return cuCtxPopCurrent(&scene->context);
    case RECORD_LEGACY: return cuEventRecord(scene->uncaptured, NULL);
    case PROBE_LEGACY: return cuStreamIsCapturing(NULL, &status);
    case SYNC_CONTEXT: return cuCtxSynchronize();
    case RECORD_CONTEXT:
        if (!cuCtxRecordEvent) finish(SKIPPED, "needs CUDA 12.5");
        return cuCtxRecordEvent(scene->context, scene->uncaptured);
    }
    finish(1, "no such call");
}

static void *call_in_mode(void *argument) {
    struct scene *scene = argument;
    int mode = scene->variant & RELAXED ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL;
    MUST(cuCtxSetCurrent(scene->context));
    MUST(cuThreadExchangeStreamCaptureMode((void *)&mode));
    scene->result = make_call(scene);
    MUST(cuThreadExchangeStreamCaptureMode((void *)&mode));
    return NULL;
}

static void during_capture(int variant) {
    struct scene scene = {.variant = variant, .context = use_device(0)};
    CUgraph graph;
    CUstream origin = new_stream(variant & BLOCKING ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
    scene.capturing = variant & ON_FORK ? new_stream(CU_STREAM_NON_BLOCKING) : origin;
    scene.other = new_stream(CU_STREAM_NON_BLOCKING);
    spin(scene.other, 0);
    scene.uncaptured = mark(scene.other);
    MUST(cuMemAlloc(&scene.block, 32 * MIB));
    MUST(cuCtxSynchronize());
    if ((variant & CALL) == ALLOCATE_MANAGED) need_managed(4 * MIB);

    MUST(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    if (variant & ON_FORK) wait_for(scene.capturing, origin);
    spin(scene.capturing, 0);
    scene.captured = mark(scene.capturing);
    if (variant & OTHER_THREAD) on_another_thread(call_in_mode, &scene);
    else call_in_mode(&scene);
    /* The join fails if the capture is invalidated, which its end then shows. */
    if (variant & ON_FORK) cuStreamWaitEvent(origin, scene.captured, 0);
    const char *capture = cuStreamEndCapture(origin, &graph) ? "invalidated" : "harmless";
    if (scene.result) answer("refused, %s (%d)", capture, scene.result);
    answer("accepted, %s", capture);
}

static void invalidated_info(int asks_for_graph) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph = NULL;
    uint64_t id = 0;
    int status = -1;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    cuStreamQuery(stream);
    CUresult result = cuStreamGetCaptureInfo(stream, &status, &id, &graph, NULL, NULL);
    if (asks_for_graph) answer("%s id, %s graph", id ? "an" : "no", graph ? "a" : "no");
    answer("error %d, status %d", result, status);
}

enum { MOST_NODES = 8 };

/* The node of a kernel launched now, which must then be the stream's only tip. */
static CUgraphNode next_node(CUstream stream) {
    const CUgraphNode *tips;
    size_t count;
    int status;
    spin(stream, 0);
    MUST(cuStreamGetCaptureInfo(stream, &status, NULL, NULL, &tips, &count));
    if (count != 1) answer("%zu tips after a kernel", count);
    return tips[0];
}

static bool leads_back(CUgraphNode from, CUgraphNode to) {
    CUgraphNode before[MOST_NODES];
    size_t count = 0;
    if (from == to) return true;
    MUST(cuGraphNodeGetDependencies(from, NULL, &count));
    if (count > MOST_NODES) answer("%zu dependencies", count);
    if (count) MUST(cuGraphNodeGetDependencies(from, before, &count));
    while (count && !leads_back(before[count - 1], to)) count--;
    return count > 0;
}

static void dependencies(UNUSED int variant) {
    CUstream origin = new_stream(CU_STREAM_NON_BLOCKING), side = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    MUST(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CUgraphNode root = next_node(origin);
    MUST(cuStreamWaitEvent(side, mark(origin), 0));
    CUgraphNode left = next_node(origin), right = next_node(side);
    MUST(cuStreamWaitEvent(origin, mark(side), 0));
    CUgraphNode joined = next_node(origin);
    bool is_diamond = leads_back(left, root) && leads_back(right, root) && !leads_back(right, left) &&
                      leads_back(joined, left) && leads_back(joined, right);
    MUST(cuStreamEndCapture(origin, &graph));
    answer_whether(is_diamond);
}

/* As in the pool, one event serves every fork and join, and ordinary work after the capture. */
static CUevent spare;

/*
 * A watcher is a stream that is forked from a capturing one and joined straight back, in relaxed
 * mode. It then tells whether that capture is still open. NULL asks for a new one.
 */
static CUstream attach_watcher(CUstream watcher, CUstream capturing) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
    if (!watcher) watcher = new_stream(CU_STREAM_NON_BLOCKING);
    if (!spare) MUST(cuEventCreate(&spare, CU_EVENT_DISABLE_TIMING));
    MUST(cuEventRecord(spare, capturing));
    MUST(cuStreamWaitEvent(watcher, spare, 0));
    MUST(cuEventRecord(spare, watcher));
    MUST(cuStreamWaitEvent(capturing, spare, 0));
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
    return watcher;
}

enum watched { ORIGIN, OPEN_FORK, JOINED_FORK };

/* Watchers come before any node and after the last, and the origin is a blocking stream. */
static void watcher_is_harmless(int watched) {
    CUstream origin = new_stream(CU_STREAM_DEFAULT), stream = watched == ORIGIN ? origin : new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    size_t nodes;
    MUST(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    if (watched != ORIGIN) wait_for(stream, origin);
    attach_watcher(NULL, stream);
    spin(stream, 0);
    if (watched == JOINED_FORK) wait_for(origin, stream);
    attach_watcher(NULL, stream);
    if (watched == OPEN_FORK) wait_for(origin, stream);
    CUresult result = cuStreamEndCapture(origin, &graph);
    if (result) answer("invalidated (%d)", result);
    MUST(cuEventRecord(spare, stream));
    MUST(cuEventSynchronize(spare));
    MUST(cuGraphGetNodes(graph, NULL, &nodes));
    answer("harmless, %d nodes added", (int)nodes - 1);
}

static void print_status(const char *before, CUstream watcher) {
    int status;
    CUresult result = cuStreamIsCapturing(watcher, &status);
    if (result) printf("%serror %d", before, result);
    else printf("%s%d", before, status);
}

/* The first capture is watched on a fork that has been joined, and the second on its origin. */
static void watcher_status(int is_invalidated) {
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    MUST(cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_GLOBAL));
    wait_for(side, first);
    spin(side, 0);
    wait_for(first, side);
    CUstream watcher = attach_watcher(NULL, side);
    spin(first, 0);
    print_status("status ", watcher);
    if (is_invalidated) {
        cuStreamQuery(first);
        print_status(", ", watcher);
    }
    cuStreamEndCapture(first, &graph);
    print_status(", ", watcher);

    MUST(cuStreamBeginCapture(second, CU_STREAM_CAPTURE_MODE_GLOBAL));
    attach_watcher(watcher, second);
    spin(second, 0);
    print_status(", ", watcher);
    CUresult result = cuStreamEndCapture(second, &graph);
    print_status(", ", watcher);
    answer("%s", result ? ", but the later capture fails" : "");
}

static atomic_bool is_destroyed;

static void on_destroy(UNUSED void *data) { is_destroyed = true; }

static bool is_destroyed_within(int milliseconds) {
    for (; milliseconds > 0 && !is_destroyed; milliseconds--) usleep(1000);
    return is_destroyed;
}

static void user_object(int is_invalidated) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph, clone;
    CUgraphExec executable;
    CUuserObject object;
    int status;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuStreamGetCaptureInfo(stream, &status, NULL, &graph, NULL, NULL));
    MUST(cuUserObjectCreate(&object, &status, on_destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    MUST(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    spin(stream, LONG_MS);
    if (is_invalidated) {
        cuStreamQuery(stream);
        cuStreamEndCapture(stream, &graph);
        answer_whether(is_destroyed_within(3000));
    }
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphClone(&clone, graph));
    MUST(cuGraphDestroy(graph));
    if (is_destroyed_within(30)) answer("with the graph");
    MUST(cuGraphInstantiate(&executable, clone, 0));
    MUST(cuGraphDestroy(clone));
    if (is_destroyed_within(30)) answer("with the clone");
    MUST(cuGraphLaunch(executable, stream));
    MUST(cuGraphExecDestroy(executable));
    if (is_destroyed_within(30) && is_pending(cuStreamQuery(stream))) answer("with the executable");
    MUST(cuStreamSynchronize(stream));
    answer("%s", is_destroyed_within(3000) ? "after the last launch" : "not in 3 s");
}

static atomic_int objects_ended;

static void note_turn(void *turn) { *(atomic_int *)turn = ++objects_ended; }

/* Its destructor sets `turn`, which is 0 until then, to its place among the objects that have ended. */
static CUuserObject new_object(atomic_int *turn) {
    CUuserObject object;
    MUST(cuUserObjectCreate(&object, turn, note_turn, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    return object;
}

/* Destroys a graph that holds the object. A launch outlives its executable, and is then waited for. */
static void destroy_graph_with(CUuserObject object, CUstream stream, bool is_launched) {
    CUgraph graph;
    CUgraphExec executable;
    int status;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuStreamGetCaptureInfo(stream, &status, NULL, &graph, NULL, NULL));
    MUST(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    spin(stream, 2);
    MUST(cuStreamEndCapture(stream, &graph));
    if (is_launched) MUST(cuGraphInstantiate(&executable, graph, 0));
    MUST(cuGraphDestroy(graph));
    if (!is_launched) return;
    MUST(cuGraphLaunch(executable, stream));
    MUST(cuGraphExecDestroy(executable));
    MUST(cuCtxSynchronize());
}

enum loose_question { ENDS_PROMPTLY, ENDS_AFTER_GRAPH, ENDS_AFTER_LAUNCH };

/* No driver call is made while a destructor is awaited, so none can be what sets it off. */
static void loose_object(int question) {
    enum { ROUNDS = 50 };
    static atomic_int graph_turns[ROUNDS], loose_turns[ROUNDS];
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    double slowest = 0;
    int early = 0;
    for (int round = 0; round < ROUNDS; round++) {
        bool is_launched = question == ENDS_PROMPTLY ? round % 2 : question == ENDS_AFTER_LAUNCH;
        destroy_graph_with(new_object(&graph_turns[round]), stream, is_launched);
        MUST(cuUserObjectRelease(new_object(&loose_turns[round]), 1));
        double start = seconds_now();
        for (; !loose_turns[round]; usleep(20)) {
            if (seconds_now() > start + 1) answer("not in 1 s");
        }
        double waited = seconds_now() - start;
        if (waited > slowest) slowest = waited;
        early += !graph_turns[round] || graph_turns[round] > loose_turns[round];
    }
    if (question == ENDS_PROMPTLY) answer("yes (within %.0f us)", 1e6 * slowest);
    if (early) answer("no (first in %d of %d)", early, ROUNDS);
    answer("yes");
}

#define HARMLESS "accepted, harmless", during_capture
#define FATAL "refused, invalidated", during_capture
#define NO_TRACE "harmless, 0 nodes added", watcher_is_harmless

const struct question capture_questions[] = {
    {RULE, "During a capture: cuMemAlloc", FATAL, ALLOCATE},
    {RULE, "During a capture: cuMemAlloc on another thread", FATAL, ALLOCATE | OTHER_THREAD},
    {RULE, "During a capture: cuMemFree", FATAL, FREE},
    {RULE, "During a capture: synchronize another stream", FATAL, SYNC_OTHER},
    {OPEN, "During a capture: query another stream", FATAL, QUERY_OTHER},
    {RULE, "During a capture: query an uncaptured event", FATAL, QUERY_EVENT},
    {RULE, "During a capture: synchronize an uncaptured event", FATAL, SYNC_EVENT},
    {RULE, "During a capture: the virtual memory calls", HARMLESS, MAP_AND_UNMAP},
    {RULE, "During a capture: cuMemGetInfo", HARMLESS, MEMORY_INFO},
    {RULE, "During a capture: retain, push, identify and pop the context", HARMLESS, ASK_CONTEXT},
    {RULE, "During a capture: identify another stream, wait and record on it", HARMLESS, FENCE_OTHER},
    {RULE, "During a capture: record on the legacy stream", HARMLESS, RECORD_LEGACY},
    {RULE, "Relaxed: cuMemAlloc", HARMLESS, ALLOCATE | RELAXED},
    {RULE, "Relaxed: cuMemAllocManaged", HARMLESS, ALLOCATE_MANAGED | RELAXED},
    {RULE, "Relaxed: cuMemFree", HARMLESS, FREE | RELAXED},
    {RULE, "Relaxed: cuMemFree while a blocking stream captures", HARMLESS, FREE | RELAXED | BLOCKING},
    {RULE, "Relaxed: query an uncaptured event", HARMLESS, QUERY_EVENT | RELAXED},
    {RULE, "Relaxed: synchronize one on another thread", HARMLESS, SYNC_EVENT | RELAXED | OTHER_THREAD},
    {RULE, "Relaxed: query the capturing stream", FATAL, QUERY_OWN | RELAXED},
    {RULE, "Relaxed: synchronize it", FATAL, SYNC_OWN | RELAXED},
    {RULE, "Relaxed: make it wait for an uncaptured event", FATAL, WAIT_UNCAPTURED | RELAXED},
    {RULE, "Relaxed: query a captured event", FATAL, QUERY_CAPTURED | RELAXED},
    {RULE, "Relaxed: synchronize the context", FATAL, SYNC_CONTEXT | RELAXED},
    {RULE, "Relaxed: cuCtxRecordEvent", FATAL, RECORD_CONTEXT | RELAXED},
    {RULE, "Relaxed: record on the legacy stream while a blocking stream captures", FATAL, RECORD_LEGACY | RELAXED | BLOCKING},
    {OPEN, "Global: cuStreamGetId on a capture's origin", FATAL, GET_ID},
    {OPEN, "Global: cuStreamGetId on a fork", FATAL, GET_ID | ON_FORK},
    {OPEN, "Relaxed: cuStreamGetId on a capture's origin", FATAL, GET_ID | RELAXED},
    {OPEN, "Relaxed: cuStreamGetId on a fork", FATAL, GET_ID | RELAXED | ON_FORK},
    {OPEN, "Global: cuStreamGetCtx on a capture's origin", FATAL, GET_CONTEXT},
    {OPEN, "Global: cuStreamGetCtx on a fork", FATAL, GET_CONTEXT | ON_FORK},
    {OPEN, "Relaxed: cuStreamGetCtx on a capture's origin", FATAL, GET_CONTEXT | RELAXED},
    {OPEN, "Relaxed: cuStreamGetCtx on a fork", FATAL, GET_CONTEXT | RELAXED | ON_FORK},
    {RULE, "Ask whether the legacy stream captures while a blocking stream does", "refused, harmless", during_capture,
     PROBE_LEGACY | BLOCKING},
    {RULE, "Do a capture's tips and dependencies show a fork and its join?", "yes", dependencies, 0},
    {RULE, "Ask about an invalidated capture", "error 0, status 2", invalidated_info, 0},
    {OPEN, "What else does it tell?", "no id, no graph", invalidated_info, 1},
    {RULE, "Relaxed: fork a new stream, a watcher, from an origin and join it at once", NO_TRACE, ORIGIN},
    {RULE, "The same from a fork", NO_TRACE, OPEN_FORK},
    {RULE, "The same from a fork that has been joined", NO_TRACE, JOINED_FORK},
    {RULE, "A watcher's status: open, ended, then open and ended in a later capture", "status 1, 0, 1, 0", watcher_status, 0},
    {RULE, "The same, with the first capture invalidated before its end", "status 1, 2, 0, 1, 0", watcher_status, 1},
    {RULE, "When does a graph's user object end?", "after the last launch", user_object, 0},
    {RULE, "Does it end when its capture fails?", "yes", user_object, 1},
    {RULE, "Does an object never attached end within 1 s of its release?", "yes", loose_object, ENDS_PROMPTLY},
    {OPEN, "Does it end after the object of a graph destroyed just before?", "yes", loose_object, ENDS_AFTER_GRAPH},
    {OPEN, "And after that of a graph whose last launch was just waited for?", "yes", loose_object, ENDS_AFTER_LAUNCH},
    {0},
};
