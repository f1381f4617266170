/* CUDA graphs. A graph is a count of kernels, and a process captures one at a time. */
#include "simcuda.h"

struct CUgraph_st { _Atomic u64 kernels; };
struct CUgraphExec_st { u64 kernels; };

static _Atomic cudaGraph_t graph_in_capture;
static _Atomic cudaStream_t stream_in_capture;
static _Atomic u64 capture_id;

int is_capturing(void) { return graph_in_capture != NULL; }
int is_captured(cudaStream_t stream) { return is_capturing() && stream == stream_in_capture; }

int capture(u64 kernels) {
    cudaGraph_t graph = graph_in_capture;
    if (graph) graph->kernels += kernels;
    return graph != NULL;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    TRY(need_context());
    if (is_capturing()) return fail(cudaErrorIllegalState);
    capture_id++;
    stream_in_capture = stream;
    graph_in_capture = calloc(1, sizeof(struct CUgraph_st));
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!is_captured(stream)) return fail(cudaErrorIllegalState);
    *graph = graph_in_capture;
    graph_in_capture = NULL;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, u64 *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (id) *id = capture_id;
    if (graph) *graph = graph_in_capture;
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* PyTorch asks only for the count, to warn of an empty graph. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes) return fail(cudaErrorNotSupported);
    *count = graph->kernels;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, u64 flags) {
    *runnable = malloc(sizeof **runnable);
    (*runnable)->kernels = graph->kernels;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) { return launch(runnable->kernels); }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
    free(runnable);
    return cudaSuccess;
}
