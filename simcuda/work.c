/* Kernels compute nothing, but each adds GPU time, which the launching thread works off in the box. */
#include "simcuda.h"
#include <stdatomic.h>

#define DEFAULT_KERNEL_US 20
#define DEFAULT_UTIL 90
/* A visit to the box costs more than a kernel, so kernels wait until there is this much work, or this many. */
#define BATCH_S 0.02
#define BATCH_KERNELS 1000
/* Even at no time a kernel, the visit shows whether the GPU is lost. */
#define SHORTEST_S 1e-6

static _Atomic u64 waiting[MAX_GPUS];
static double kernel_s;
static unsigned util;

static void read_pace(void) {
    const char *microseconds = getenv("SIMCUDA_KERNEL_US"), *percent = getenv("SIMCUDA_UTIL");
    kernel_s = (microseconds ? atof(microseconds) : DEFAULT_KERNEL_US) / 1e6;
    util = percent ? atoi(percent) : DEFAULT_UTIL;
}

cudaError_t finish_work(void) {
    TRY(need_context());
    u64 kernels = atomic_exchange(waiting + current_device(), 0);
    if (!kernels) return cudaSuccess;
    cudaError_t error = driver.sim_work(current_device(), 1, util, SHORTEST_S + kernels * kernel_s);
    if (!error) return cudaSuccess;
    fail_for_good(error);
    return fail(error);
}

cudaError_t add_work(u64 kernels) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_pace);
    TRY(need_context());
    if (capture(kernels)) return cudaSuccess;
    u64 count = waiting[current_device()] += kernels;
    return count * kernel_s >= BATCH_S || count >= BATCH_KERNELS ? finish_work() : cudaSuccess;
}

cudaError_t launch(u64 kernels) {
    TRY(add_work(kernels));
    forget_copies();
    return cudaSuccess;
}

/* The build makes every function that launches a kernel call this one. */
int launch_one(void) { return launch(1); }

/* PyTorch works out the sizes of its launches from these two, and divides by them. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes =
        (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 75, .binaryVersion = 75};
    return need_context();
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int block_size,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = 4;
    return need_context();
}
