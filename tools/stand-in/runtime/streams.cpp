// Streams, events and graphs.
#include <cstring>

#include "runtime.h"

using namespace runtime;

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  FORWARD(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  FORWARD(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { FORWARD(cuStreamCreate(stream, CU_STREAM_DEFAULT)); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { FORWARD(cuStreamDestroy(stream)); }

ON_STREAM(cudaStreamGetPriority, (cudaStream_t stream, int* priority), cuStreamGetPriority(stream, priority))
ON_STREAM(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery(stream))
ON_STREAM(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
ON_STREAM(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
          cuStreamWaitEvent(stream, event, flags))
ON_STREAM(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void* data),
          cuLaunchHostFunc(stream, function, data))

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { FORWARD(cuEventCreate(event, flags)); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { FORWARD(cuEventCreate(event, CU_EVENT_DEFAULT)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { FORWARD(cuEventDestroy(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { FORWARD(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { FORWARD(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  FORWARD(cuEventElapsedTime(milliseconds, start, end));
}

ON_STREAM(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
ON_STREAM(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags),
          cuEventRecordWithFlags(event, stream, flags))

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  FORWARD(cuIpcGetEventHandle(reinterpret_cast<CUipcEventHandle*>(handle), event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  CUipcEventHandle same;
  std::memcpy(&same, &handle, sizeof same);
  FORWARD(cuIpcOpenEventHandle(event, same));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  FORWARD(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

ON_STREAM(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode),
          cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)))
ON_STREAM(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph), cuStreamEndCapture(stream, graph))
ON_STREAM(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* state),
          cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(state)))
ON_STREAM(cudaStreamGetCaptureInfo,
          (cudaStream_t stream, cudaStreamCaptureStatus* state, unsigned long long* id, cudaGraph_t* graph,
           const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges, size_t* count),
          cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus*>(state),
                                 reinterpret_cast<cuuint64_t*>(id), graph, nodes,
                                 reinterpret_cast<const CUgraphEdgeData**>(edges), count))

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long flags) {
  FORWARD(cuGraphInstantiateWithFlags(exec, graph, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(exec, graph, flags);
}

ON_STREAM(cudaGraphLaunch, (cudaGraphExec_t exec, cudaStream_t stream), cuGraphLaunch(exec, stream))

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { FORWARD(cuGraphDestroy(graph)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { FORWARD(cuGraphExecDestroy(exec)); }

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  FORWARD(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned references,
                                 unsigned flags) {
  FORWARD(cuUserObjectCreate(object, data, destroy, references, flags));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  FORWARD(cuUserObjectRelease(object, count));
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  FORWARD(cuGraphRetainUserObject(graph, object, count, flags));
}

}  // extern "C"
