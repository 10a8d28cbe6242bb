/* Streams and events. "Busy" is a stream with a long kernel running. */
#include "conformance.h"

#pragma weak cuCtxRecordEvent

static CUstream busy(unsigned flags) {
    CUstream stream = new_stream(flags);
    spin(stream, LONG_MS);
    return stream;
}

static void pending_query(UNUSED int variant) { answer("error %d", cuEventQuery(mark(busy(CU_STREAM_NON_BLOCKING)))); }

static void never_recorded(UNUSED int variant) {
    CUevent event;
    busy(CU_STREAM_DEFAULT);
    MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    answer_whether(!is_pending(cuEventQuery(event)));
}

static void idle_record(UNUSED int variant) {
    CUstream stream = busy(CU_STREAM_NON_BLOCKING);
    MUST(cuStreamSynchronize(stream));
    answer_whether(!is_pending(cuEventQuery(mark(stream))));
}

static void snapshot(UNUSED int variant) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    spin(stream, 1);
    CUevent event = mark(stream);
    spin(stream, LONG_MS);
    MUST(cuEventSynchronize(event));
    answer_whether(is_pending(cuStreamQuery(stream)));
}

static void other_context(UNUSED int variant) {
    CUcontext context;
    CUevent event = mark(NULL);
    MUST(cuCtxCreate(&context, 0, 0));
    answer_call(cuEventRecord(event, new_stream(CU_STREAM_NON_BLOCKING)));
}

enum after_wait { NOTHING, RECORD_AGAIN, DESTROY };

/* "Yes" also shows that the wait did not block the host. */
static void wait_holds(int after) {
    CUstream waiting = new_stream(CU_STREAM_NON_BLOCKING), idle = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = mark(busy(CU_STREAM_NON_BLOCKING));
    MUST(cuStreamWaitEvent(waiting, event, 0));
    CUevent behind = mark(waiting);
    if (after == RECORD_AGAIN) MUST(cuEventRecord(event, idle));
    if (after == DESTROY) MUST(cuEventDestroy(event));
    for (double until = seconds_now() + 0.02; seconds_now() < until;) {
        if (!is_pending(cuEventQuery(behind))) answer_whether(false);
    }
    answer_whether(true);
}

static void wait_across_devices(UNUSED int variant) {
    need_peer();
    use_device(1);
    CUstream waiting = new_stream(CU_STREAM_NON_BLOCKING);
    use_device(0);
    CUevent event = mark(busy(CU_STREAM_NON_BLOCKING));
    MUST(cuStreamWaitEvent(waiting, event, 0));
    use_device(1);
    MUST(cuEventSynchronize(mark(waiting)));
    answer_whether(!is_pending(cuEventQuery(event)));
}

enum default_case { LEGACY_AFTER_BLOCKING, LEGACY_AFTER_NON_BLOCKING, LEGACY_AFTER_PER_THREAD, BLOCKING_AFTER_LEGACY };

static void implicit_order(int which) {
    CUstream other = new_stream(which == LEGACY_AFTER_NON_BLOCKING ? CU_STREAM_NON_BLOCKING : CU_STREAM_DEFAULT);
    if (which == LEGACY_AFTER_PER_THREAD) other = CU_STREAM_PER_THREAD;
    CUstream first = which == BLOCKING_AFTER_LEGACY ? NULL : other, second = first ? NULL : other;
    spin(first, LONG_MS);
    CUevent earlier = mark(first);
    MUST(cuEventSynchronize(mark(second)));
    answer_whether(!is_pending(cuEventQuery(earlier)));
}

/* The pool's free on the legacy stream records an event and submits nothing else. */
static void record_orders_blocking_streams(UNUSED int variant) {
    CUstream second = new_stream(CU_STREAM_DEFAULT);
    CUevent earlier = mark(busy(CU_STREAM_DEFAULT));
    mark(NULL);
    spin(second, 0);
    MUST(cuStreamSynchronize(second));
    answer_whether(!is_pending(cuEventQuery(earlier)));
}

static void *per_thread_id(void *id) {
    use_device(0);
    MUST(cuStreamGetId(CU_STREAM_PER_THREAD, id));
    return NULL;
}

static void default_ids(UNUSED int variant) {
    unsigned long long null, legacy, mine, theirs, later;
    MUST(cuStreamGetId(NULL, &null));
    MUST(cuStreamGetId(CU_STREAM_LEGACY, &legacy));
    per_thread_id(&mine);
    on_another_thread(per_thread_id, &theirs);
    on_another_thread(per_thread_id, &later);
    answer_whether(null == legacy && mine != legacy && theirs != mine && later != theirs && later != mine);
}

static void ids_across_devices(UNUSED int variant) {
    unsigned long long first, second;
    need_peer();
    MUST(cuStreamGetId(NULL, &first));
    use_device(1);
    MUST(cuStreamGetId(NULL, &second));
    answer_whether(first != second);
}

static void destroy_returns(UNUSED int variant) {
    CUstream stream = busy(CU_STREAM_NON_BLOCKING);
    CUevent event = mark(stream);
    MUST(cuStreamDestroy(stream));
    answer_whether(is_pending(cuEventQuery(event)));
}

static void reuse(int asks_for_ids) {
    enum { STREAMS = 64 };
    CUstream handles[STREAMS];
    unsigned long long ids[STREAMS];
    bool is_handle_reused = false, is_id_reused = false;
    for (int index = 0; index < STREAMS; index++) {
        handles[index] = new_stream(CU_STREAM_NON_BLOCKING);
        MUST(cuStreamGetId(handles[index], &ids[index]));
        MUST(cuStreamDestroy(handles[index]));
        for (int earlier = 0; earlier < index; earlier++) {
            is_handle_reused |= handles[earlier] == handles[index];
            is_id_reused |= ids[earlier] == ids[index];
        }
    }
    answer_whether(asks_for_ids ? is_id_reused : is_handle_reused);
}

enum fenced { RUNNING, DESTROYED, WAITS_FOR_DEVICE, WAITS_FOR_CONTEXT };

static void context_event(int fenced) {
    if (!cuCtxRecordEvent) finish(SKIPPED, "needs CUDA 12.5");
    if (fenced == WAITS_FOR_DEVICE) need_peer();
    /* Making a context may wait for the device, so both are made before the kernel starts. */
    CUcontext working = use_device(0), context = working;
    if (fenced == WAITS_FOR_DEVICE) context = use_device(1);
    if (fenced == WAITS_FOR_CONTEXT) MUST(cuCtxCreate(&context, 0, 0));
    CUstream waiting = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent fence = mark(waiting);

    MUST(cuCtxSetCurrent(working));
    CUstream stream = busy(CU_STREAM_NON_BLOCKING);
    CUevent earlier = mark(stream);
    if (fenced == DESTROYED) MUST(cuStreamDestroy(stream));
    MUST(cuCtxSetCurrent(context));
    if (context != working) MUST(cuStreamWaitEvent(waiting, earlier, 0));
    if (!is_pending(cuEventQuery(earlier))) finish(SKIPPED, "the kernel had already ended");

    MUST(cuCtxRecordEvent(context, fence));
    if (!is_pending(cuEventQuery(earlier))) answer("blocks the host");
    MUST(cuEventSynchronize(fence));
    answer_whether(!is_pending(cuEventQuery(earlier)));
}

static void free_waits(UNUSED int variant) {
    CUdeviceptr block;
    MUST(cuMemAlloc(&block, 32 * MIB));
    CUevent event = mark(busy(CU_STREAM_NON_BLOCKING));
    MUST(cuMemFree(block));
    answer_whether(!is_pending(cuEventQuery(event)));
}

enum contextless { GET_CURRENT, ALLOCATE, CREATE_EVENT, DEFAULT_STREAM, USE_EVENT, ASK_STREAM };

static void no_context(int call) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = mark(stream);
    CUcontext context;
    CUdeviceptr block;
    unsigned long long id;
    int status;
    MUST(cuCtxSetCurrent(NULL));
    switch ((enum contextless)call) {
    case GET_CURRENT: answer_whether(cuCtxGetCurrent(&context) == CUDA_SUCCESS && !context);
    case ALLOCATE: answer_call(cuMemAlloc(&block, 512));
    case CREATE_EVENT: answer_call(cuEventCreate(&event, 0));
    case DEFAULT_STREAM: answer_call(cuStreamQuery(NULL));
    case USE_EVENT: answer_call(cuEventRecord(event, stream));
    case ASK_STREAM:
        answer_whether(!cuStreamIsCapturing(stream, &status) && !cuStreamGetId(stream, &id) &&
                       !cuStreamGetCtx(stream, &context));
    }
}

const struct question stream_questions[] = {
    {RULE, "Query an event behind a running kernel", "error 600", pending_query, 0},
    {RULE, "Does an event never recorded read as complete?", "yes", never_recorded, 0},
    {OPEN, "Is an event recorded on an idle stream complete at once?", "yes", idle_record, 0},
    {RULE, "Does an event cover only the work before its record?", "yes", snapshot, 0},
    {RULE, "Record an event on another context's stream", "refused", other_context, 0},
    {RULE, "Does a wait hold up its stream, and not the host?", "yes", wait_holds, NOTHING},
    {RULE, "Does a wait still hold when its event is recorded again?", "yes", wait_holds, RECORD_AGAIN},
    {RULE, "Does a wait still hold when its event is destroyed?", "yes", wait_holds, DESTROY},
    {RULE, "Does a wait work across devices?", "yes", wait_across_devices, 0},
    {RULE, "Does an event on the legacy stream wait for a blocking stream?", "yes", implicit_order, LEGACY_AFTER_BLOCKING},
    {RULE, "For the per-thread stream?", "yes", implicit_order, LEGACY_AFTER_PER_THREAD},
    {RULE, "For a non-blocking stream?", "no", implicit_order, LEGACY_AFTER_NON_BLOCKING},
    {RULE, "Does an event on a blocking stream wait for the legacy stream?", "yes", implicit_order, BLOCKING_AFTER_LEGACY},
    {RULE, "Does a record on the legacy stream order two blocking streams?", "yes", record_orders_blocking_streams, 0},
    {RULE, "Do the legacy stream and each thread's own have ids of their own?", "yes", default_ids, 0},
    {RULE, "Do two devices' legacy streams have different ids?", "yes", ids_across_devices, 0},
    {RULE, "Does destroying a busy stream return at once?", "yes", destroy_returns, 0},
    {OPEN, "Does a destroyed stream's handle come back?", "yes", reuse, 0},
    {RULE, "Does its id come back?", "no", reuse, 1},
    {RULE, "Does cuCtxRecordEvent cover a non-blocking stream's work, without blocking?", "yes", context_event, RUNNING},
    {RULE, "The work of a stream that has been destroyed?", "yes", context_event, DESTROYED},
    {RULE, "A stream's wait for another device's event, with no work after it?", "yes", context_event, WAITS_FOR_DEVICE},
    {OPEN, "The same wait for another context's event, which one card can show?", "yes", context_event, WAITS_FOR_CONTEXT},
    {OPEN, "Does cuMemFree wait for the device?", "no", free_waits, 0},
    {RULE, "With no context: does cuCtxGetCurrent succeed with NULL?", "yes", no_context, GET_CURRENT},
    {RULE, "With no context: can a stream be asked its capture, id and context?", "yes", no_context, ASK_STREAM},
    {RULE, "With no context: cuMemAlloc", "refused", no_context, ALLOCATE},
    {RULE, "With no context: create an event", "refused", no_context, CREATE_EVENT},
    {RULE, "With no context: query the default stream", "refused", no_context, DEFAULT_STREAM},
    {OPEN, "With no context: record an event on a created stream", "refused", no_context, USE_EVENT},
    {0},
};
