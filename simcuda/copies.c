/* What can be read from a GPU: zeros, except for small copies made since the last kernel.
 *
 * Those are kept because DDP, for one, sends its models' shapes through the GPU and compares them. They are forgotten
 * because a kernel may have written anywhere, and a stale value can pass for its result, such as a count. */
#include "simcuda.h"

#define LARGEST_KEPT (64 * 1024)
#define MOST_KEPT 256

typedef struct { const char *start; size_t size; char *bytes; } Copy;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Copy kept[MOST_KEPT]; /* oldest first */
static int kept_count;

void forget_copies(void) {
    pthread_mutex_lock(&mutex);
    while (kept_count) free(kept[--kept_count].bytes);
    pthread_mutex_unlock(&mutex);
}

static void keep(Copy copy) {
    pthread_mutex_lock(&mutex);
    if (kept_count == MOST_KEPT) {
        free(kept[0].bytes);
        memmove(kept, kept + 1, --kept_count * sizeof *kept);
    }
    kept[kept_count++] = copy;
    pthread_mutex_unlock(&mutex);
}

static int is_on_gpu(const void *address) {
    Region region;
    return find_region(address, &region) && !is_on_host(region);
}

static void read_into(char *to, const char *from, size_t size) {
    if (!is_on_gpu(from)) {
        memmove(to, from, size);
        return;
    }
    memset(to, 0, size);
    pthread_mutex_lock(&mutex);
    for (const Copy *copy = kept; copy < kept + kept_count; copy++) {
        const char *start = copy->start > from ? copy->start : from;
        const char *end = copy->start + copy->size < from + size ? copy->start + copy->size : from + size;
        if (start < end) memcpy(to + (start - from), copy->bytes + (start - copy->start), end - start);
    }
    pthread_mutex_unlock(&mutex);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    TRY(add_work(1));
    if (!size || is_captured(stream)) return cudaSuccess;
    if (!is_on_gpu(to)) {
        read_into(to, from, size);
    } else if (size <= LARGEST_KEPT) {
        Copy copy = {.start = to, .size = size, .bytes = malloc(size)};
        read_into(copy.bytes, from, size);
        keep(copy);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, NULL) ?: finish_work();
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}
