/* What the files of the stand-in CUDA runtime share. Only CUDA's own names are exported (see exports.map). */
#include "../simgpu/driver.h"
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define CUDA_13_0 13000

/* Returns from the caller if the call fails, and keeps the error for cudaGetLastError. */
#define TRY(call) \
    do { \
        cudaError_t error_ = (call); \
        if (error_) return fail(error_); \
    } while (0)

/* start.c */

/* The box's libcuda.so.1. Its functions can be called once start_cuda has succeeded. */
extern struct Driver {
    void *library;
    typeof(cuInit) *cuInit;
    typeof(cuDeviceGetUuid) *cuDeviceGetUuid;
    typeof(cuCtxSetCurrent) *cuCtxSetCurrent;
    typeof(sim_device_count) *sim_device_count;
    typeof(sim_slot) *sim_slot;
    typeof(sim_name) *sim_name;
    typeof(sim_total_bytes) *sim_total_bytes;
    typeof(sim_free_bytes) *sim_free_bytes;
    typeof(sim_held_bytes) *sim_held_bytes;
    typeof(sim_book) *sim_book;
    typeof(sim_work) *sim_work;
    typeof(sim_record_set) *sim_record_set;
} driver;

cudaError_t start_cuda(void);

/* errors.c */

cudaError_t fail(cudaError_t error);
/* After a kernel has failed, so does every call that needs a context. */
void fail_for_good(cudaError_t error);
cudaError_t lasting_error(void);

/* contexts.c */

int current_device(void);
cudaError_t check_device(int device);
/* Creates the context of this thread's device, if it has none. */
cudaError_t need_context(void);
/* Takes memory on a device, or gives it back. */
cudaError_t book(int device, long long bytes);

/* ledger.c */

void note_held(int device, u64 bytes);

/* regions.c */

typedef enum { DEVICE_MEMORY, POOL_MEMORY, PINNED_MEMORY, REGISTERED_MEMORY, RESERVED_ADDRESSES } Kind;
typedef struct { char *start; size_t size; Kind kind; int device; } Region;

static inline int is_on_host(Region region) { return region.kind == PINNED_MEMORY || region.kind == REGISTERED_MEMORY; }

/* Returns the new region's start, or NULL. With a null `start` it maps addresses of its own. */
void *add_region(Region region);
/* Finds the region that has this address anywhere in it. */
int find_region(const void *address, Region *found);
void remove_region(Region region);

/* copies.c */

void forget_copies(void);

/* pools.c */

cudaError_t free_to_pool(Region region);

/* work.c */

/* A copy takes as long as a kernel. */
cudaError_t add_work(u64 kernels);
cudaError_t launch(u64 kernels);
/* Waits until the kernels launched on this thread's device have had their time. */
cudaError_t finish_work(void);

/* graphs.c */

/* Whether a capture is under way, and so has taken the kernels. */
int capture(u64 kernels);
int is_capturing(void);
int is_captured(cudaStream_t stream);
