/* A stand-in training job. Like a framework under gpuq's hook, it keeps to the job's cap and reports its peaks. */
#include "driver.h"
#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SPIKE_S 0.1
#define FIRST_REGION (2 * MIB)
#define REPORT_BYTES 4096

static int first, count, doubling, ignore_cap;
static const char *tag = "";
static char error[128];
static u64 need_mib, cap = ~0ULL, pool, peak_tensors, peak_pool;

static u64 least(u64 a, u64 b) { return a < b ? a : b; }
static u64 most(u64 a, u64 b) { return a > b ? a : b; }

static double monotonic_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* The file that gpuq/caps/hook/report.py writes. */
static void report(void) {
    static double first_s;
    const char *folder = getenv("GPUQ_JOB_PEAKS");
    if (!folder || ignore_cap) return;
    first_s = first_s ?: monotonic_s();
    char text[REPORT_BYTES], path[4096], *end = text;
    end += sprintf(end, "{\"framework\":\"PyTorch\",\"capped\":true,\"first_s\":%f,\"last_s\":%f", first_s, monotonic_s());
    const char *names[] = {"tensors", "pool", "context"};
    u64 sizes[] = {peak_tensors, peak_pool, sim_context_bytes()};
    for (int kind = 0; kind < 3; kind++) {
        end += sprintf(end, ",\"%s\":{", names[kind]);
        for (int i = 0; i < count; i++)
            end += sprintf(end, "%s\"%s\":%llu", i ? "," : "", sim_uuid(first + i), sizes[kind]);
        *end++ = '}';
    }
    end += sprintf(end, ",\"error\":\"%s\"}", error);
    memset(end, ' ', text + sizeof text - end);
    snprintf(path, sizeof path, "%s/%d.json", folder, getpid());
    int fd = open(path, O_WRONLY | O_CREAT, 0600);
    if (fd >= 0 && write(fd, text, sizeof text) >= 0) close(fd);
}

static _Noreturn void finish(const char *event, int code) {
    if (peak_pool || *error) report();
    sim_record(event, tag, first, count, need_mib);
    exit(code);
}

static void check(int result, const char *event) {
    if (!result) return;
    const char *text;
    cuGetErrorString(result, &text);
    fprintf(stderr, "RuntimeError: CUDA error: %s\n", text);
    finish(result == SIM_OUT_OF_MEMORY ? "oom" : result == SIM_DEVICE_BUSY ? "busy" : event, 1);
}

/* On every device, or on none. */
static int resize_pool(u64 bytes) {
    for (int i = 0; i < count; i++) {
        if (!sim_book(first + i, bytes - pool)) continue;
        while (i--) sim_book(first + i, pool - bytes);
        return 0;
    }
    pool = bytes;
    peak_pool = most(peak_pool, pool);
    return 1;
}

static u64 largest_pool(void) {
    u64 bytes = cap;
    for (int i = 0; i < count; i++) bytes = least(bytes, pool + sim_free_bytes(first + i));
    return bytes;
}

/* TensorFlow's and JAX's pools take a region twice as large as the last, if there is room, and never shrink. */
static u64 doubled(u64 tensors) {
    u64 bytes = FIRST_REGION;
    while (bytes < tensors) bytes *= 2;
    return most(most(pool, tensors), least(bytes, largest_pool()));
}

static void hold(u64 tensors) {
    if (tensors > cap || !resize_pool(doubling ? doubled(tensors) : tensors)) {
        sprintf(error, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate %llu.00 MiB.",
                (tensors - pool) / MIB);
        fprintf(stderr, "%s\n", error);
        finish("oom", 1);
    }
    peak_tensors = most(peak_tensors, tensors);
    report();
}

/* Like cudnn.benchmark's search, it takes what it can get of `bytes`, and never fails for want of it. */
static void spike(u64 bytes) {
    if (resize_pool(most(pool, least(bytes, largest_pool())))) peak_tensors = most(peak_tensors, pool);
    report();
}

static void read_cap(void) {
    const char *mib = getenv("GPUQ_JOB_MEM_MIB");
    if (!mib || ignore_cap) return;
    u64 reserved = atoll(mib) * MIB;
    cap = reserved - least(sim_context_bytes(), reserved / 2);
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"mib", 1, 0, 'm'},     {"grow-mib", 1, 0, 'g'}, {"spike-mib", 1, 0, 'p'}, {"util", 1, 0, 'u'},
        {"seconds", 1, 0, 's'}, {"warmup", 1, 0, 'w'},   {"use", 1, 0, 'n'},       {"rank", 1, 0, 'r'},
        {"tag", 1, 0, 't'},     {"exit", 1, 0, 'x'},     {"graphics", 0, 0, 'G'},  {"doubling", 0, 0, 'D'},
        {"ignore-cap", 0, 0, 'I'}, {0},
    };
    double seconds = 1, warmup = 0;
    long long mib = 1024, grow_mib = 0, spike_mib = -1;
    int util = 50, use = 0, code = 0, graphics = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'm': mib = atoll(optarg); break;
        case 'g': grow_mib = atoll(optarg); break;
        case 'p': spike_mib = atoll(optarg); break;
        case 'u': util = atoi(optarg); break;
        case 's': seconds = atof(optarg); break;
        case 'w': warmup = atof(optarg); break;
        case 'n': use = atoi(optarg); break;
        case 'r': first = atoi(optarg), use = 1; break;
        case 't': tag = optarg; break;
        case 'x': code = atoi(optarg); break;
        case 'G': graphics = 1; break;
        case 'D': doubling = 1; break;
        case 'I': ignore_cap = 1; break;
        default: return 2;
        }
    }
    if (graphics) sim_only_draw();
    if (spike_mib < 0) spike_mib = graphics ? 0 : mib + mib / 4;
    need_mib = most(mib, grow_mib) + (graphics ? 0 : sim_context_bytes() / MIB);
    count = first < sim_device_count() ? least(sim_device_count() - first, use ?: MAX_GPUS) : 0;
    read_cap();

    sim_record("start", tag, first, count, need_mib);
    int started = cuInit(0);
    check(started ?: count ? SIM_OK : SIM_NO_DEVICE, started && started != SIM_NO_DEVICE ? "no-driver" : "no-gpu");
    if (warmup) usleep(warmup * 1e6);
    report();
    /* A DDP rank that touches CUDA before it picks its own GPU leaves a context on the first. */
    if (first) check(sim_book(0, 0), "error");
    for (int i = 0; i < count; i++) check(sim_book(first + i, 0), "error");
    hold(mib * MIB);
    double spike_s = spike_mib <= mib ? 0 : seconds / 2 < SPIKE_S ? seconds / 2 : SPIKE_S;
    if (spike_s) {
        spike(spike_mib * MIB);
        check(sim_work(first, count, util, spike_s), "lost");
        hold(mib * MIB);
    }
    check(sim_work(first, count, util, seconds / 2 - spike_s), "lost");
    if (grow_mib) hold(grow_mib * MIB);
    check(sim_work(first, count, util, seconds / 2), "lost");
    finish("end", code);
}
