/* A stand-in libcuda.so.1: it picks GPUs as CUDA would, books memory and time in the box, and keeps the ledger. */
#include "box.h"
#include <pthread.h>
#include <sys/stat.h>

#define DEFAULT_CONTEXT_MIB 450
#define TICK_S 0.02
/* A process counts as at work for this long after a tick, so that a late wake-up leaves no gap. */
#define LEASE_S 0.1
#define MEMSET_BYTES_A_SECOND 300e9

static Gpu gpus[MAX_GPUS];
static int gpu_count, visible[MAX_GPUS], visible_count, init_result = SIM_NOT_INITIALIZED, held_fd = -1;
static Proc held, procs[MAX_PROCS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* The slots in CUDA's order, which leaves out the GPUs that it cannot reach. */
static int enumerate(int *slots) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int by_bus = !fault("fastest-first") || (order && !strcmp(order, "PCI_BUS_ID")), n = 0;
    for (int i = 0; i < gpu_count; i++) {
        int slot = by_bus ? i : gpu_count - 1 - i;
        if (!is_lost(slot) && !is_hidden(gpus + slot)) slots[n++] = slot;
    }
    return n;
}

static int find_slot(const char *word, const int *slots, int n) {
    for (int i = 0; i < n; i++)
        if (strlen(word) > 4 && !strncmp(word, gpus[slots[i]].uuid, strlen(word))) return slots[i];
    char *end;
    long index = strtol(word, &end, 10);
    return end == word || *end || index < 0 || index >= n ? -1 : slots[index];
}

static void choose_gpus(void) {
    gpu_count = read_gpus(gpus);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
        visible_count = enumerate(visible);
        return;
    }
    /* Like CUDA, ignore the first entry that names no GPU and all that follow it. */
    int slots[MAX_GPUS], n = enumerate(slots), slot;
    char *words = strdup(list), *rest = words, *word;
    while (visible_count < MAX_GPUS && (word = strsep(&rest, ",")) && (slot = find_slot(word, slots, n)) >= 0)
        visible[visible_count++] = slot;
    free(words);
}

int sim_device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_gpus);
    return visible_count;
}

int sim_slot(int device) { return sim_device_count(), visible[device]; }
const char *sim_name(int device) { return gpus[sim_slot(device)].name; }
const char *sim_uuid(int device) { return gpus[sim_slot(device)].uuid; }
u64 sim_total_bytes(int device) { return gpus[sim_slot(device)].total - gpus[sim_slot(device)].reserved; }
u64 sim_held_bytes(int device) { return held.bytes[sim_slot(device)]; }
int sim_pid(void) { return host_pid(); }
void sim_only_draw(void) { held.graphics = 1; }

u64 sim_context_bytes(void) {
    const char *mib = getenv("SIMCUDA_CONTEXT_MIB");
    return (mib ? atoi(mib) : DEFAULT_CONTEXT_MIB) * MIB;
}

u64 sim_free_bytes(int device) {
    pthread_mutex_lock(&mutex);
    u64 taken = load_on(sim_slot(device), procs, read_procs(procs)).bytes;
    pthread_mutex_unlock(&mutex);
    return sim_total_bytes(device) - taken;
}

/* A forked child, such as a data loader, must not keep its parent's memory booked. */
static void forget_in_child(void) {
    close(held_fd);
    held_fd = -1;
    held = (Proc){0};
}

static int publish(void) {
    if (held_fd < 0) {
        held.pid = host_pid();
        const char *path = in_box("procs/%d", held.pid);
        unlink(path);
        if ((held_fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644)) < 0) return SIM_UNKNOWN;
        fchmod(held_fd, 0644);
        fcntl(held_fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK});
        pthread_atfork(NULL, NULL, forget_in_child);
    }
    return pwrite(held_fd, &held, sizeof held, 0) == sizeof held ? SIM_OK : SIM_UNKNOWN;
}

int sim_book(int device, long long bytes) {
    if (device < 0 || device >= sim_device_count()) return SIM_INVALID_DEVICE;
    int slot = visible[device], result;
    pthread_mutex_lock(&mutex);
    /* The lock keeps two processes from taking the same room. */
    int lock = open(in_box("devices"), O_RDONLY | O_CLOEXEC);
    flock(lock, LOCK_EX);
    Load load = load_on(slot, procs, read_procs(procs));
    int new_context = !held.bytes[slot] && !held.graphics;
    if (new_context) bytes += sim_context_bytes();
    if (new_context && load.computing && fault("exclusive-mode")) result = SIM_DEVICE_BUSY;
    else if (bytes > 0 && load.bytes + bytes > sim_total_bytes(device)) result = SIM_OUT_OF_MEMORY;
    else held.bytes[slot] += bytes, result = publish();
    flock(lock, LOCK_UN); /* a child forked meanwhile shares the descriptor */
    close(lock);
    pthread_mutex_unlock(&mutex);
    return result;
}

/* The share of its solo speed that each process keeps on a time-sliced GPU (see README.md). */
static double speed(Load load) {
    if (load.busy <= 1) return 1;
    return 0.96 * (load.util > 100 ? 100.0 / load.util : 1);
}

/* Marks this process as at work, and returns its speed; 0 if one of the GPUs is lost. */
static double tick(int first, int count, unsigned util) {
    pthread_mutex_lock(&mutex);
    double at = now(), rate = 1;
    if (at > held.busy_until + UTIL_WINDOW_S) held.busy_from = at;
    if (util) held.busy_until = at + LEASE_S;
    for (int i = first; i < first + count; i++) held.util[visible[i]] = util;
    publish();
    int n = read_procs(procs);
    for (int i = first; i < first + count; i++) {
        double here = is_lost(visible[i]) ? 0 : util ? speed(load_on(visible[i], procs, n)) : 1;
        if (here < rate) rate = here;
    }
    pthread_mutex_unlock(&mutex);
    return rate;
}

int sim_work(int first, int count, unsigned util, double solo_seconds) {
    for (double before = now(); solo_seconds > 0;) {
        double rate = tick(first, count, util);
        if (!rate) return SIM_LAUNCH_FAILED;
        usleep(1e6 * (solo_seconds / rate < TICK_S ? solo_seconds / rate : TICK_S));
        double after = now();
        solo_seconds -= (after - before) * rate;
        before = after;
    }
    return SIM_OK;
}

void sim_record(const char *event, const char *tag, int first, int count, u64 mib) {
    sim_record_set(event, tag, count ? ((1u << count) - 1) << first : 0, mib);
}

void sim_record_set(const char *event, const char *tag, unsigned devices, u64 mib) {
    char list[4 * MAX_GPUS] = "";
    for (int device = 0; device < MAX_GPUS; device++)
        if (devices >> device & 1) sprintf(list + strlen(list), "%s%d", *list ? "," : "", sim_slot(device));
    int fd = open(in_box("ledger.jsonl"), O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(fd, "{\"t\":%.6f,\"event\":\"%s\",\"tag\":\"%s\",\"pid\":%d,\"uid\":%d,\"gpus\":[%s],\"mib\":%llu}\n", now(),
            event, tag, host_pid(), getuid(), list, mib);
    close(fd);
}

/* The rest is the part of CUDA's driver API that gpuq, its examples and PyTorch look up in this library. */

static __thread int current;

static void start(void) {
    sim_device_count();
    if (fault("mismatch")) init_result = SIM_DRIVER_MISMATCH;
    else if (fault("no-cuda")) init_result = SIM_UNKNOWN;
    else if (fault("no-driver") || !visible_count) init_result = SIM_NO_DEVICE;
    else open_driver(gpu_count), init_result = SIM_OK;
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return init_result;
}

int cuGetErrorString(int code, const char **text) {
    switch (code) {
    case SIM_OK: *text = "no error"; break;
    case SIM_OUT_OF_MEMORY: *text = "out of memory"; break;
    case SIM_NOT_INITIALIZED: *text = "initialization error"; break;
    case SIM_DEVICE_BUSY: *text = "CUDA-capable device(s) is/are busy or unavailable"; break;
    case SIM_NO_DEVICE: *text = "no CUDA-capable device is detected"; break;
    case SIM_INVALID_DEVICE: *text = "invalid device ordinal"; break;
    case SIM_LAUNCH_FAILED: *text = "unspecified launch failure"; break;
    case SIM_DRIVER_MISMATCH: *text = "system has unsupported display driver / cuda driver combination"; break;
    default: *text = "unknown error";
    }
    return SIM_OK;
}

int cuDeviceGetCount(int *count) { return init_result ?: (*count = visible_count, SIM_OK); }

int cuDeviceGet(int *device, int ordinal) {
    return init_result ?: ordinal < 0 || ordinal >= visible_count ? SIM_INVALID_DEVICE : (*device = ordinal, SIM_OK);
}

int cuDeviceGetUuid(unsigned char bytes[16], int device) {
    const char *digits = sim_uuid(device) + strlen("GPU");
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", bytes + i);
    }
    return SIM_OK;
}

int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, sim_book(device, 0); }
int cuCtxSetCurrent(long context) { return current = context ? context - 1 : 0, SIM_OK; }

int cuCtxGetCurrent(long *context) {
    if (init_result) return init_result;
    *context = sim_held_bytes(current) ? current + 1 : 0;
    return SIM_OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    if (init_result) return init_result;
    *flags = 0;
    *active = sim_held_bytes(device) > 0;
    return SIM_OK;
}

int cuCtxSynchronize(void) { return SIM_OK; }
/* No address is backed by memory, and nothing is freed before the process ends. */
int cuMemAlloc_v2(u64 *address, size_t size) { return *address = sim_held_bytes(current), sim_book(current, size); }
int cuMemsetD8_v2(u64 address, unsigned char value, size_t size) {
    return sim_work(current, 1, 33, size / MEMSET_BYTES_A_SECOND);
}

/* PyTorch compiles a few kernels, such as prod's, when they are first used. They take no time here. */
int cuModuleLoadData(const void **module, const void *image) {
    *module = image;
    return SIM_OK;
}

int cuModuleGetFunction(const void **function, const void *module, const char *name) {
    *function = module;
    return SIM_OK;
}

int cuLaunchKernel(void) { return SIM_OK; }

/* NVRTC asks for the driver's private functions. It copes with a refusal, but not with no answer. */
int cuGetExportTable(const void **table, const void *id) { return SIM_UNKNOWN; }
