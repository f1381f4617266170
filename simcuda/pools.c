/* The pool behind `backend:cudaMallocAsync`, one a device. It never fragments, and keeps what it has taken until it
 * is trimmed, which is how PyTorch sets it up. */
#include "simcuda.h"

#define POOL_STEP (32 * MIB)

typedef struct CUmemPoolHandle_st { u64 used, reserved, peak_used, peak_reserved; } Pool;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Pool pools[MAX_GPUS];

static u64 most(u64 a, u64 b) { return a > b ? a : b; }
static u64 in_steps(u64 bytes) { return (bytes + POOL_STEP - 1) / POOL_STEP * POOL_STEP; }

static cudaError_t resize(Pool *pool, u64 bytes) {
    if (bytes == pool->reserved) return cudaSuccess;
    TRY(book(pool - pools, bytes - pool->reserved));
    pool->reserved = bytes;
    pool->peak_reserved = most(pool->peak_reserved, bytes);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    TRY(check_device(device));
    *pool = pools + device;
    return cudaSuccess;
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
    TRY(need_context());
    *pointer = NULL;
    if (!size) return cudaSuccess;
    Region region = {.size = size, .kind = POOL_MEMORY, .device = current_device()};
    if (!(region.start = add_region(region))) return fail(cudaErrorMemoryAllocation);
    Pool *pool = pools + region.device;
    pthread_mutex_lock(&mutex);
    cudaError_t error = resize(pool, most(pool->reserved, in_steps(pool->used + size)));
    if (!error) pool->used += size;
    pool->peak_used = most(pool->peak_used, pool->used);
    pthread_mutex_unlock(&mutex);
    if (error) remove_region(region);
    else *pointer = region.start;
    return error;
}

cudaError_t free_to_pool(Region region) {
    remove_region(region);
    pthread_mutex_lock(&mutex);
    pools[region.device].used -= region.size;
    pthread_mutex_unlock(&mutex);
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) { return cudaFree(pointer); }

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t kept) {
    pthread_mutex_lock(&mutex);
    u64 bytes = in_steps(most(pool->used, kept));
    cudaError_t error = bytes < pool->reserved ? resize(pool, bytes) : cudaSuccess;
    pthread_mutex_unlock(&mutex);
    return error;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
    pthread_mutex_lock(&mutex);
    Pool seen = *pool;
    pthread_mutex_unlock(&mutex);
    u64 *bytes = value;
    switch (attribute) {
    case cudaMemPoolAttrUsedMemCurrent: *bytes = seen.used; break;
    case cudaMemPoolAttrUsedMemHigh: *bytes = seen.peak_used; break;
    case cudaMemPoolAttrReservedMemCurrent: *bytes = seen.reserved; break;
    case cudaMemPoolAttrReservedMemHigh: *bytes = seen.peak_reserved; break;
    default: return fail(cudaErrorNotSupported);
    }
    return cudaSuccess;
}

/* Setting a peak resets it. */
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
    pthread_mutex_lock(&mutex);
    if (attribute == cudaMemPoolAttrUsedMemHigh) pool->peak_used = pool->used;
    if (attribute == cudaMemPoolAttrReservedMemHigh) pool->peak_reserved = pool->reserved;
    pthread_mutex_unlock(&mutex);
    return cudaSuccess;
}

/* What a graph allocates comes from the device's pool here, so graphs have no memory of their own. */
cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute, void *value) {
    *(u64 *)value = 0;
    return cudaSuccess;
}
