/* cudaMalloc, which PyTorch's allocator uses by default, and pinned memory. */
#include "simcuda.h"

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    TRY(need_context());
    *free_bytes = driver.sim_free_bytes(current_device());
    *total_bytes = driver.sim_total_bytes(current_device());
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    TRY(need_context());
    *pointer = NULL;
    if (!size) return cudaSuccess;
    Region region = {.size = size, .kind = DEVICE_MEMORY, .device = current_device()};
    if (!(region.start = add_region(region))) return fail(cudaErrorMemoryAllocation);
    cudaError_t error = book(region.device, size);
    if (error) {
        remove_region(region);
        return fail(error);
    }
    *pointer = region.start;
    return cudaSuccess;
}

/* The context that it needs is on the thread's device, wherever the memory is. */
cudaError_t cudaFree(void *pointer) {
    TRY(need_context());
    if (!pointer) return cudaSuccess;
    Region region;
    if (!find_region(pointer, &region) || region.start != pointer) return fail(cudaErrorInvalidValue);
    if (region.kind == POOL_MEMORY) return free_to_pool(region);
    if (region.kind != DEVICE_MEMORY) return fail(cudaErrorInvalidValue);
    remove_region(region);
    TRY(book(region.device, -(long long)region.size));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    TRY(need_context());
    *pointer = add_region((Region){.size = size ?: 1, .kind = PINNED_MEMORY, .device = current_device()});
    return *pointer ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    TRY(need_context());
    if (!pointer || !size) return fail(cudaErrorInvalidValue);
    Region region = {.start = pointer, .size = size, .kind = REGISTERED_MEMORY, .device = current_device()};
    return add_region(region) ? cudaSuccess : fail(cudaErrorHostMemoryAlreadyRegistered);
}

static cudaError_t unpin(void *pointer, Kind kind) {
    TRY(start_cuda());
    Region region;
    if (!find_region(pointer, &region) || region.kind != kind) return fail(cudaErrorInvalidValue);
    remove_region(region);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return pointer ? unpin(pointer, PINNED_MEMORY) : cudaSuccess; }
cudaError_t cudaHostUnregister(void *pointer) { return unpin(pointer, REGISTERED_MEMORY); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    TRY(start_cuda());
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    Region region;
    if (!find_region(pointer, &region)) return cudaSuccess;
    int on_host = is_on_host(region);
    attributes->type = on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = region.device;
    attributes->devicePointer = (void *)pointer;
    attributes->hostPointer = on_host ? (void *)pointer : NULL;
    return cudaSuccess;
}

/* Sharing memory between processes fails here, since the other process would get no address. */
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) { return fail(cudaErrorNotSupported); }
