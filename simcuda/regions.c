/* The addresses that have been handed out. All are the host's, and only pinned memory is ever written to. */
#include "simcuda.h"
#include <search.h>
#include <sys/mman.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree;

/* Regions that overlap are equal, so a region of one byte finds the one around it. */
static int compare(const void *left, const void *right) {
    const Region *a = left, *b = right;
    if (a->start + a->size <= b->start) return -1;
    return b->start + b->size <= a->start;
}

void *add_region(Region region) {
    if (!region.start) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        region.start = mmap(NULL, region.size, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (region.start == MAP_FAILED) return NULL;
    }
    Region *kept = malloc(sizeof *kept);
    *kept = region;
    pthread_mutex_lock(&mutex);
    int is_new = *(Region **)tsearch(kept, &tree, compare) == kept;
    pthread_mutex_unlock(&mutex);
    if (!is_new) free(kept);
    return is_new ? region.start : NULL;
}

int find_region(const void *address, Region *found) {
    pthread_mutex_lock(&mutex);
    Region **node = tfind(&(Region){.start = (char *)address, .size = 1}, &tree, compare);
    if (node) *found = **node;
    pthread_mutex_unlock(&mutex);
    return node != NULL;
}

void remove_region(Region region) {
    pthread_mutex_lock(&mutex);
    Region *kept = *(Region **)tfind(&region, &tree, compare);
    tdelete(&region, &tree, compare);
    pthread_mutex_unlock(&mutex);
    free(kept);
    if (region.kind != REGISTERED_MEMORY) munmap(region.start, region.size);
}
