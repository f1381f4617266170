/* The driver's calls behind `expandable_segments:True`: addresses are reserved once, and memory is mapped into them
 * piece by piece. As driver calls, they do not set the runtime's last error. */
#include "simcuda.h"

#define GRANULARITY (2 * MIB)

/* The start of CUmemAllocationProp. Its header, cuda.h, cannot be included beside the stand-in driver's. */
typedef struct { int type, handle_types; struct cudaMemLocation location; } Wanted;
typedef struct { int device; size_t size; } Piece;

int cuMemGetAllocationGranularity(size_t *granularity, const Wanted *wanted, int option) {
    *granularity = GRANULARITY;
    return SIM_OK;
}

int cuMemAddressReserve(void **start, size_t size, size_t alignment, void *hint, u64 flags) {
    *start = add_region((Region){.size = size, .kind = RESERVED_ADDRESSES, .device = current_device()});
    return *start ? SIM_OK : SIM_OUT_OF_MEMORY;
}

int cuMemAddressFree(void *start, size_t size) {
    Region region;
    if (!find_region(start, &region) || region.kind != RESERVED_ADDRESSES) return cudaErrorInvalidValue;
    remove_region(region);
    return SIM_OK;
}

int cuMemCreate(Piece **piece, size_t size, const Wanted *wanted, u64 flags) {
    int error = book(wanted->location.id, size);
    if (error) return error;
    *piece = malloc(sizeof **piece);
    **piece = (Piece){.device = wanted->location.id, .size = size};
    return SIM_OK;
}

/* The real driver waits for the piece to be unmapped, which PyTorch has done by now. */
int cuMemRelease(Piece *piece) {
    int error = book(piece->device, -(long long)piece->size);
    free(piece);
    return error;
}

/* Nothing is stored at a GPU's addresses, so it does not matter where a piece is. */
int cuMemMap(void *start, size_t size, size_t offset, Piece *piece, u64 flags) { return SIM_OK; }
int cuMemSetAccess(void *start, size_t size, const void *access, size_t count) { return SIM_OK; }
int cuMemUnmap(void *start, size_t size) { return SIM_OK; }
