/* Finds and initialises the driver. That waits for the first CUDA call, so other processes never notice the preload. */
#include "simcuda.h"
#include <dlfcn.h>

#define LOAD(name) (driver.name = dlsym(driver.library, #name))

struct Driver driver;
static cudaError_t result;

/* A real driver lacks the sim_ functions, and is refused. */
static int load_driver(void) {
    driver.library = dlopen("libcuda.so.1", RTLD_NOW);
    return driver.library && LOAD(cuInit) && LOAD(cuDeviceGetUuid) && LOAD(cuCtxSetCurrent) && LOAD(sim_device_count) &&
           LOAD(sim_slot) && LOAD(sim_name) && LOAD(sim_total_bytes) && LOAD(sim_free_bytes) && LOAD(sim_held_bytes) &&
           LOAD(sim_book) && LOAD(sim_work) && LOAD(sim_record_set);
}

/* As with real CUDA, a child forked after the start cannot use it. */
static void refuse_child(void) { result = cudaErrorInitializationError; }

static void start(void) {
    result = load_driver() ? driver.cuInit(0) : cudaErrorInsufficientDriver;
    if (!result) pthread_atfork(NULL, NULL, refuse_child);
}

cudaError_t start_cuda(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return result;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDA_13_0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

static int not_supported(void) { return cudaErrorNotSupported; }

/* PyTorch asks for all the driver's functions that it may ever need, and stops if one is missing. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    TRY(start_cuda());
    *function = dlsym(driver.library, name) ?: dlsym(RTLD_DEFAULT, name) ?: not_supported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
