/* Each thread's current device, and the contexts, which are created where CUDA 12 and later create them. */
#include "simcuda.h"

static __thread int current;
static _Atomic int has_context[MAX_GPUS];

int current_device(void) { return current; }

cudaError_t check_device(int device) {
    TRY(start_cuda());
    return device >= 0 && device < driver.sim_device_count() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

/* The driver adds the context to a device's first booking. */
cudaError_t book(int device, long long bytes) {
    cudaError_t error = driver.sim_book(device, bytes);
    if (error) return error;
    has_context[device] = 1;
    note_held(device, driver.sim_held_bytes(device));
    return cudaSuccess;
}

static cudaError_t need_context_on(int device) {
    TRY(check_device(device));
    TRY(lasting_error());
    if (!has_context[device]) TRY(book(device, 0));
    return cudaSuccess;
}

cudaError_t need_context(void) { return need_context_on(current); }

cudaError_t cudaGetDevice(int *device) {
    TRY(start_cuda());
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    TRY(need_context_on(device));
    current = device;
    return driver.cuCtxSetCurrent(device + 1);
}
