/* Copies and fills. Small ones are carried out, since DDP, for one, sends its models' shapes through the GPU and
 * compares them. Large ones are not, so that a card's worth of tensors takes no RAM. */
#include "simcuda.h"

#define LARGEST_KEPT (64 * 1024)

static cudaError_t copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    TRY(launch(1));
    if (size <= LARGEST_KEPT || kind == cudaMemcpyHostToHost) memmove(to, from, size);
    else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return copy(to, from, size, kind) ?: finish_work();
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return copy(to, from, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
    return copy(to, from, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    TRY(launch(1));
    if (size <= LARGEST_KEPT) memset(to, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return cudaMemset(to, value, size);
}
