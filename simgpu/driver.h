/* What the stand-in libcuda.so.1 offers to simjob and simcuda. A device is CUDA's number for a visible GPU. */
#define _GNU_SOURCE
#include <time.h>

#define MAX_GPUS 16
#define FIRST_BUS 2 /* the PCI bus of the GPU in slot 0 */
#define MIB (1024ULL * 1024)

typedef unsigned long long u64;

/* The driver's and the runtime's codes are the same for these. */
enum {
    SIM_OK = 0, SIM_OUT_OF_MEMORY = 2, SIM_NOT_INITIALIZED = 3, SIM_DEVICE_BUSY = 46, SIM_NO_DEVICE = 100,
    SIM_INVALID_DEVICE = 101, SIM_LAUNCH_FAILED = 719, SIM_DRIVER_MISMATCH = 803, SIM_UNKNOWN = 999,
};

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

int cuInit(unsigned flags);
int cuGetErrorString(int code, const char **text);
int cuDeviceGetUuid(unsigned char bytes[16], int device);
/* A context is its device's number plus one, so that none is null. */
int cuCtxSetCurrent(long context);

/* These read CUDA_VISIBLE_DEVICES, once, and need no cuInit. */
int sim_device_count(void);
int sim_slot(int device);
int sim_pid(void);
const char *sim_name(int device);
const char *sim_uuid(int device);
u64 sim_total_bytes(int device);
u64 sim_free_bytes(int device);

/* What this process holds, context included; 0 until it has a context there. */
u64 sim_held_bytes(int device);
u64 sim_context_bytes(void);
/* Takes or gives back memory. The first call for a device also creates the context. */
int sim_book(int device, long long bytes);
/* Lists this process with those that only draw, like Xorg. Call it before the first sim_book. */
void sim_only_draw(void);

/* Works on `count` devices from `first` on, for as long as their other users make it take. */
int sim_work(int first, int count, unsigned util, double solo_seconds);

/* Adds a line to the ledger. */
void sim_record(const char *event, const char *tag, int first, int count, u64 mib);
/* The same for any set of devices, one bit each. */
void sim_record_set(const char *event, const char *tag, unsigned devices, u64 mib);
