/* What a capture tolerates, and when a graph's user object ends. */
#include <stdatomic.h>
#include <unistd.h>

#include "conformance.h"

#pragma weak cuCtxRecordEvent

/* A variant is one call, and any of the circumstances. The capture's mode is always global. */
enum call {
    ALLOCATE, ALLOCATE_MANAGED, FREE, MEMORY_INFO, MAP_AND_UNMAP, SYNC_OTHER, QUERY_OTHER, QUERY_EVENT, SYNC_EVENT,
    FENCE_OTHER, QUERY_OWN, SYNC_OWN, QUERY_CAPTURED, WAIT_UNCAPTURED, GET_ID, GET_CONTEXT, ASK_CONTEXT,
    RECORD_LEGACY, PROBE_LEGACY, SYNC_CONTEXT, RECORD_CONTEXT, BRIEF_STREAM
};
enum { CALL = 0xff, RELAXED = 0x100, OTHER_THREAD = 0x200, BLOCKING = 0x400 };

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
    case BRIEF_STREAM:
        scene->other = new_stream(CU_STREAM_NON_BLOCKING);
        MUST(cuStreamGetId(scene->other, &id));
        return cuStreamDestroy(scene->other);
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
    scene.capturing = new_stream(variant & BLOCKING ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
    scene.other = new_stream(CU_STREAM_NON_BLOCKING);
    spin(scene.other, 0);
    scene.uncaptured = mark(scene.other);
    MUST(cuMemAlloc(&scene.block, 32 * MIB));
    MUST(cuCtxSynchronize());

    MUST(cuStreamBeginCapture(scene.capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
    spin(scene.capturing, 0);
    scene.captured = mark(scene.capturing);
    if (variant & OTHER_THREAD) on_another_thread(call_in_mode, &scene);
    else call_in_mode(&scene);
    const char *capture = cuStreamEndCapture(scene.capturing, &graph) ? "invalidated" : "harmless";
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

#define HARMLESS "accepted, harmless", during_capture
#define FATAL "refused, invalidated", during_capture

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
    {RULE, "Relaxed: create a stream, ask its id and destroy it", HARMLESS, BRIEF_STREAM | RELAXED},
    {RULE, "Relaxed: the same while a blocking stream captures", HARMLESS, BRIEF_STREAM | RELAXED | BLOCKING},
    {RULE, "Relaxed: query the capturing stream", FATAL, QUERY_OWN | RELAXED},
    {RULE, "Relaxed: synchronize it", FATAL, SYNC_OWN | RELAXED},
    {OPEN, "Relaxed: ask its id", FATAL, GET_ID | RELAXED},
    {OPEN, "Relaxed: ask its context", FATAL, GET_CONTEXT | RELAXED},
    {RULE, "Relaxed: make it wait for an uncaptured event", FATAL, WAIT_UNCAPTURED | RELAXED},
    {RULE, "Relaxed: query a captured event", FATAL, QUERY_CAPTURED | RELAXED},
    {RULE, "Relaxed: synchronize the context", FATAL, SYNC_CONTEXT | RELAXED},
    {RULE, "Relaxed: cuCtxRecordEvent", FATAL, RECORD_CONTEXT | RELAXED},
    {RULE, "Relaxed: record on the legacy stream while a blocking stream captures", FATAL, RECORD_LEGACY | RELAXED | BLOCKING},
    {RULE, "Ask whether the legacy stream captures while a blocking stream does", "refused, harmless", during_capture,
     PROBE_LEGACY | BLOCKING},
    {RULE, "Do a capture's tips and dependencies show a fork and its join?", "yes", dependencies, 0},
    {RULE, "Ask about an invalidated capture", "error 0, status 2", invalidated_info, 0},
    {OPEN, "What else does it tell?", "no id, no graph", invalidated_info, 1},
    {RULE, "When does a graph's user object end?", "after the last launch", user_object, 0},
    {RULE, "Does it end when its capture fails?", "yes", user_object, 1},
    {0},
};
