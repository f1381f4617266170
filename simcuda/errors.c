/* The last error, and the one that lasts. Their names and texts come from the real runtime, which PyTorch loads. */
#include "simcuda.h"

static __thread cudaError_t last;
static _Atomic cudaError_t lasting;

cudaError_t fail(cudaError_t error) {
    last = error;
    return error;
}

void fail_for_good(cudaError_t error) { lasting = error; }
cudaError_t lasting_error(void) { return lasting; }

cudaError_t cudaPeekAtLastError(void) { return lasting_error() ?: last; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last = cudaSuccess;
    return error;
}
