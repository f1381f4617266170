/* The one answer that PyTorch needs from cuBLAS: there is an algorithm for this product. */
#include "simcuda.h"

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}
