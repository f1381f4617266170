/* A stand-in libnvidia-ml.so.1. Calls missing here raise FunctionNotFound in nvidia-ml-py. */
#include "box.h"

#define VALUE_NOT_AVAILABLE (~0ULL)
#define NO_INSTANCE (~0u)

enum {
    OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, RESET_REQUIRED = 16,
    VERSION_MISMATCH = 18,
};
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } ProcessInfo;
typedef struct { unsigned pid; u64 microseconds; unsigned sm, memory, encoder, decoder; } ProcessSample;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } PciInfo;
typedef struct { unsigned version, sensor; int celsius; } Temperature;

static Gpu gpus[MAX_GPUS];
static int gpu_count;
/* A client numbers the GPUs that were there when it opened the driver. */
static int listed[MAX_GPUS], listed_count, opens, client_fd;

static int check(const Gpu *g) {
    while (fault("hang")) usleep(20000);
    if (g < gpus || g >= gpus + gpu_count) return INVALID_ARGUMENT;
    return is_lost(g - gpus) ? GPU_IS_LOST : OK;
}
#define CHECK(g) do { int error = check(g); if (error) return error; } while (0)
#define ANSWER(g, out, value) do { CHECK(g); *(out) = (value); return OK; } while (0)

static int copy(char *out, unsigned size, const char *text) {
    return snprintf(out, size, "%s", text) < (int)size ? OK : INSUFFICIENT_SIZE;
}

static Load load(const Gpu *g) {
    Proc procs[MAX_PROCS];
    return load_on(g - gpus, procs, read_procs(procs));
}

/* Its solo utilisation, as a mean over the window that ends at `until`. */
static double mean_util(const Proc *p, int slot, double until) {
    double from = p->busy_from > until - UTIL_WINDOW_S ? p->busy_from : until - UTIL_WINDOW_S;
    double to = p->busy_until < until ? p->busy_until : until;
    return to > from ? p->util[slot] * (to - from) / UTIL_WINDOW_S : 0;
}

static double sum_of_utils(int slot, const Proc *procs, int n, double until) {
    double sum = 0;
    for (const Proc *p = procs; p < procs + n; p++) sum += mean_util(p, slot, until);
    return sum;
}

static unsigned busy_percent(const Gpu *g) {
    Proc procs[MAX_PROCS];
    double at = now(), sum = sum_of_utils(g - gpus, procs, read_procs(procs), at);
    return sum > 100 ? 100 : sum + 0.5;
}

static unsigned shown_pid(const Proc *p) { return fault("foreign-pids") ? p->pid + 4200000 : p->pid; }

int nvmlInitWithFlags(unsigned flags) {
    if (fault("mismatch")) return VERSION_MISMATCH;
    if (fault("no-driver")) return DRIVER_NOT_LOADED;
    if (opens++) return OK;
    gpu_count = read_gpus(gpus);
    client_fd = open_driver(gpu_count);
    listed_count = 0;
    for (int slot = 0; slot < gpu_count; slot++)
        if (!gpu_fault("gone", slot) && !is_hidden(gpus + slot)) listed[listed_count++] = slot;
    return OK;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) {
    if (opens && !--opens) close(client_fd);
    return OK;
}
const char *nvmlErrorString(int code) { return "simulated NVML error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return copy(out, size, fault("old-driver") ? "470.256.02" : "580.95.05");
}
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return copy(out, size, "13.580.95.05"); }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = fault("old-driver") ? 11040 : 13000; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }

int nvmlDeviceGetCount_v2(unsigned *out) { *out = listed_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    if (index >= listed_count) return INVALID_ARGUMENT;
    ANSWER(gpus + listed[index], out, gpus + listed[index]);
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **out) {
    for (int i = 0; i < listed_count; i++)
        if (!strcmp(uuid, gpus[listed[i]].uuid)) return nvmlDeviceGetHandleByIndex_v2(i, out);
    return NOT_FOUND;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Gpu **out) {
    unsigned domain, bus;
    if (sscanf(bus_id, "%x:%x", &domain, &bus) != 2) return INVALID_ARGUMENT;
    for (int i = 0; i < listed_count; i++)
        if (FIRST_BUS + listed[i] == bus) return nvmlDeviceGetHandleByIndex_v2(i, out);
    return NOT_FOUND;
}
int nvmlDeviceGetIndex(Gpu *g, unsigned *out) {
    int index = 0;
    while (index < listed_count && gpus + listed[index] != g) index++;
    ANSWER(g, out, index);
}
/* Reversed on purpose: the N of /dev/nvidiaN is not the NVML index. */
int nvmlDeviceGetMinorNumber(Gpu *g, unsigned *out) { ANSWER(g, out, gpu_count - 1 - (g - gpus)); }
int nvmlDeviceGetName(Gpu *g, char *out, unsigned size) { CHECK(g); return copy(out, size, g->name); }
int nvmlDeviceGetUUID(Gpu *g, char *out, unsigned size) { CHECK(g); return copy(out, size, g->uuid); }
int nvmlDeviceGetPciInfo_v3(Gpu *g, PciInfo *out) {
    CHECK(g);
    *out = (PciInfo){.bus = FIRST_BUS + (g - gpus), .id = 0x1b0610de};
    snprintf(out->legacy, sizeof out->legacy, "0000:%02X:00.0", out->bus & 0xff);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *g, int *major, int *minor) { *minor = 1; ANSWER(g, major, 6); }
int nvmlDeviceGetComputeMode(Gpu *g, int *out) { ANSWER(g, out, fault("exclusive-mode") ? 3 : 0); }
int nvmlDeviceGetPersistenceMode(Gpu *g, int *out) { ANSWER(g, out, !fault("slow-open")); }
int nvmlDeviceGetPerformanceState(Gpu *g, int *out) {
    if (gpu_fault("wedged", g - gpus)) return RESET_REQUIRED;
    ANSWER(g, out, 2);
}
int nvmlDeviceGetMigMode(Gpu *g, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }
int nvmlDeviceGetAccountingMode(Gpu *g, int *out) { ANSWER(g, out, 0); }
int nvmlDeviceGetNvLinkState(Gpu *g, unsigned link, int *out) { return NOT_SUPPORTED; }
/* GPUs 0-1, 2-3 and so on share a PCIe switch (10); other pairs meet at the host bridge (30). */
int nvmlDeviceGetTopologyCommonAncestor(Gpu *a, Gpu *b, int *out) {
    CHECK(b);
    ANSWER(a, out, (a - gpus) / 2 == (b - gpus) / 2 ? 10 : 30);
}

int nvmlDeviceGetMemoryInfo(Gpu *g, Memory *out) {
    CHECK(g);
    if (fault("no-memory-info")) return NOT_SUPPORTED;
    u64 used = load(g).bytes + g->reserved;
    *out = (Memory){g->total, g->total - used, used};
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *g, MemoryV2 *out) {
    if (fault("old-driver")) return FUNCTION_NOT_FOUND;
    Memory v1;
    int error = nvmlDeviceGetMemoryInfo(g, &v1);
    if (!error) *out = (MemoryV2){out->version, v1.total, g->reserved, v1.free, v1.used - g->reserved};
    return error;
}
int nvmlDeviceGetUtilizationRates(Gpu *g, Utilization *out) {
    CHECK(g);
    unsigned busy = busy_percent(g);
    *out = (Utilization){busy, busy / 2};
    return OK;
}
int nvmlDeviceGetTemperature(Gpu *g, int sensor, unsigned *out) {
    ANSWER(g, out, 32 + busy_percent(g) / 2);
}
int nvmlDeviceGetTemperatureV(Gpu *g, Temperature *out) {
    if (fault("old-driver")) return FUNCTION_NOT_FOUND;
    return nvmlDeviceGetTemperature(g, out->sensor, (unsigned *)&out->celsius);
}
int nvmlDeviceGetFanSpeed(Gpu *g, unsigned *out) { ANSWER(g, out, 23 + busy_percent(g) / 2); }
int nvmlDeviceGetPowerUsage(Gpu *g, unsigned *milliwatts) {
    if (fault("no-power")) return NOT_SUPPORTED;
    ANSWER(g, milliwatts, 10000 + 2400 * busy_percent(g));
}
int nvmlDeviceGetPowerManagementLimit(Gpu *g, unsigned *milliwatts) { ANSWER(g, milliwatts, 250000); }
int nvmlDeviceGetEnforcedPowerLimit(Gpu *g, unsigned *milliwatts) { ANSWER(g, milliwatts, 250000); }

static int list_processes(Gpu *g, unsigned graphics, unsigned *count, ProcessInfo *out) {
    CHECK(g);
    Proc procs[MAX_PROCS];
    unsigned room = *count, found = 0;
    for (Proc *p = procs, *end = p + read_procs(procs); p < end; p++) {
        u64 bytes = p->bytes[g - gpus];
        if (!p->alive || !bytes || p->graphics != graphics) continue;
        u64 shown_bytes = fault("no-process-memory") ? VALUE_NOT_AVAILABLE : bytes;
        if (found < room) out[found] = (ProcessInfo){shown_pid(p), shown_bytes, NO_INSTANCE, NO_INSTANCE};
        found++;
    }
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v2(Gpu *g, unsigned *n, ProcessInfo *out) {
    return list_processes(g, 0, n, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v2(Gpu *g, unsigned *n, ProcessInfo *out) {
    return list_processes(g, 1, n, out);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *g, unsigned *n, ProcessInfo *out) {
    return fault("old-driver") ? FUNCTION_NOT_FOUND : list_processes(g, 0, n, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *g, unsigned *n, ProcessInfo *out) {
    return fault("old-driver") ? FUNCTION_NOT_FOUND : list_processes(g, 1, n, out);
}

/* Like the real call: the latest sample of each process that has worked since then, even if it has ended;
 * NOT_FOUND when there is none; and a size hint on the first try. */
int nvmlDeviceGetProcessUtilization(Gpu *g, ProcessSample *out, unsigned *count, u64 since) {
    CHECK(g);
    if (fault("no-process-util")) return NOT_SUPPORTED;
    Proc procs[MAX_PROCS];
    int n = read_procs(procs), slot = g - gpus;
    unsigned room = out ? *count : 0, found = 0;
    double at = now();
    for (Proc *p = procs; p < procs + n; p++) {
        double until = p->busy_until < at ? p->busy_until : at;
        if (!p->util[slot] || until * 1e6 < since) continue;
        double sum = sum_of_utils(slot, procs, n, until);
        unsigned share = mean_util(p, slot, until) * 100 / (sum > 100 ? sum : 100) + 0.5;
        if (found < room) out[found] = (ProcessSample){shown_pid(p), until * 1e6, share, share / 2};
        found++;
    }
    *count = found > room ? MAX_PROCS : found;
    return !found ? NOT_FOUND : found > room ? INSUFFICIENT_SIZE : OK;
}

/* Asked for by monitors such as nvitop, and of no interest here. */
#define UNSUPPORTED(name) int name() { return NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetEncoderUtilization)
UNSUPPORTED(nvmlDeviceGetDecoderUtilization)
UNSUPPORTED(nvmlDeviceGetClockInfo)
UNSUPPORTED(nvmlDeviceGetMaxClockInfo)
UNSUPPORTED(nvmlDeviceGetDisplayActive)
UNSUPPORTED(nvmlDeviceGetDisplayMode)
UNSUPPORTED(nvmlDeviceGetDriverModel)
UNSUPPORTED(nvmlDeviceGetDriverModel_v2)
UNSUPPORTED(nvmlDeviceGetTotalEccErrors)
UNSUPPORTED(nvmlDeviceGetPcieThroughput)
UNSUPPORTED(nvmlDeviceIsMigDeviceHandle)

/* PyTorch looks these up to word its out-of-memory message. */
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
int nvmlDeviceGetComputeRunningProcesses(Gpu *g, unsigned *count, void *out) { ANSWER(g, count, 0); }
