/* A stand-in training job. Like a framework under gpuq's hook, it keeps to the job's cap and reports its peaks. */
#include "driver.h"
#include <fcntl.h>
#include <getopt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SPIKE_S 0.1
#define FIRST_REGION (2 * MIB)
#define REPORT_BYTES 8192
#define ALLOWANCE_POLL_S 0.01
#define REPORT_EVERY_S 1

static int first, count, doubling, ignore_cap;
static const char *tag = "";
static char error[128], failure[256] = "null";
static u64 need_mib, cap = ~0ULL, pool, peak_tensors, peak_pool;
static u64 live, needed; /* its tensors now and at their peak, without the spike */
static u64 allowance[MAX_GPUS]; /* the one that it keeps to; 0 if it has none */
static pthread_mutex_t busy = PTHREAD_MUTEX_INITIALIZER;

static u64 least(u64 a, u64 b) { return a < b ? a : b; }
static u64 most(u64 a, u64 b) { return a > b ? a : b; }

static double monotonic_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static u64 next_region(u64 tensors) {
    u64 bytes = FIRST_REGION;
    while (bytes < tensors) bytes *= 2;
    return bytes;
}

/* The file that gpuq/caps/hook/report.py writes. */
static void report(void) {
    static double first_s;
    const char *folder = getenv("GPUQ_JOB_PEAKS");
    if (!folder || ignore_cap) return;
    first_s = first_s ?: monotonic_s();
    char text[REPORT_BYTES], path[4096], *end = text;
    end += sprintf(end, "{\"framework\":\"%s\",\"capped\":true,\"first_s\":%f,\"last_s\":%f",
                   doubling ? "JAX" : "PyTorch", first_s, monotonic_s());
    const char *names[] = {"tensors", "pool", "context", "needed", "allowance"};
    u64 sizes[] = {peak_tensors, peak_pool, sim_context_bytes(), doubling ? least(next_region(needed), peak_pool) : needed};
    for (int kind = 0; kind < (*allowance ? 5 : 4); kind++) {
        end += sprintf(end, ",\"%s\":{", names[kind]);
        for (int i = 0; i < count; i++)
            end += sprintf(end, "%s\"%s\":%llu", i ? "," : "", sim_uuid(first + i), kind < 4 ? sizes[kind] : allowance[i]);
        *end++ = '}';
    }
    end += sprintf(end, ",\"failure\":%s,\"error\":\"%s\"}", failure, error);
    memset(end, ' ', text + sizeof text - end);
    snprintf(path, sizeof path, "%s/%d.json", folder, sim_pid());
    int fd = open(path, O_WRONLY | O_CREAT, 0644);
    if (fd >= 0 && write(fd, text, sizeof text) >= 0) close(fd);
}

static _Noreturn void finish(const char *event, int code) {
    pthread_mutex_lock(&busy);
    *allowance = 0;
    if (peak_pool || *error) report();
    sim_record(event, tag, first, count, need_mib);
    exit(code);
}

static void check(int result, const char *event) {
    if (!result) return;
    const char *text;
    cuGetErrorString(result, &text);
    fprintf(stderr, "RuntimeError: CUDA error: %s\n", text);
    if (result == SIM_OUT_OF_MEMORY) sprintf(error, "RuntimeError: CUDA error: %s", text);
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
    return most(most(pool, tensors), least(next_region(tensors), largest_pool()));
}

static void hold(u64 tensors) {
    pthread_mutex_lock(&busy);
    int fits = tensors <= cap && resize_pool(doubling ? doubled(tensors) : tensors);
    if (fits) {
        live = tensors;
        needed = most(needed, tensors);
        peak_tensors = most(peak_tensors, tensors);
        report();
    } else {
        sprintf(error, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate %llu.00 MiB.",
                (tensors - live) / MIB);
        sprintf(failure, "{\"gpu\":\"%s\",\"at_s\":%f,\"tried\":%llu,\"live\":%llu,\"pool\":%llu,\"limit\":\"%s\"}",
                sim_uuid(first), monotonic_s(), tensors - live, live, live, tensors > cap ? "cap" : "card");
        fprintf(stderr, "%s\n", error);
    }
    pthread_mutex_unlock(&busy);
    if (!fits) finish("oom", 1);
}

/* Like cudnn.benchmark's search, it takes what it can get of `bytes`, and never fails for want of it. */
static void spike(u64 bytes) {
    pthread_mutex_lock(&busy);
    if (resize_pool(most(pool, least(bytes, largest_pool())))) peak_tensors = most(peak_tensors, pool);
    report();
    pthread_mutex_unlock(&busy);
}

static u64 less_context(u64 bytes) { return bytes - least(sim_context_bytes(), bytes / 2); }

static void read_cap(void) {
    const char *mib = getenv("GPUQ_JOB_MEM_MIB");
    if (mib && !ignore_cap) cap = less_context(atoll(mib) * MIB);
}

/* Like PyTorch under the hook, it takes on a new allowance once that covers what it holds and has needed. Returns
   whether it did. A pool that doubles keeps its first cap. */
static int follow_allowance(void) {
    const char *path = getenv("GPUQ_JOB_ALLOWANCE");
    if (!path || ignore_cap || doubling) return 0;
    char text[REPORT_BYTES] = "";
    int fd = open(path, O_RDONLY);
    if (fd < 0) return 0;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    u64 allowed[MAX_GPUS] = {0}, limit = ~0ULL;
    for (int i = 0; i < count; i++) {
        char *entry = size > 0 ? strstr(text, sim_uuid(first + i)) : NULL;
        if (!entry || !(entry = strchr(entry, ':'))) return 0;
        allowed[i] = atoll(entry + 1) * MIB;
        limit = least(limit, less_context(allowed[i]));
    }
    if (!memcmp(allowed, allowance, sizeof allowed) || limit < most(pool, needed)) return 0;
    memcpy(allowance, allowed, sizeof allowed);
    cap = limit;
    return 1;
}

static void *keep_following(void *unused) {
    for (double reported_s = monotonic_s();; usleep(ALLOWANCE_POLL_S * 1e6)) {
        pthread_mutex_lock(&busy);
        if (follow_allowance() || monotonic_s() - reported_s > REPORT_EVERY_S) report(), reported_s = monotonic_s();
        pthread_mutex_unlock(&busy);
    }
    return NULL;
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"mib", 1, 0, 'm'},     {"grow-mib", 1, 0, 'g'}, {"spike-mib", 1, 0, 'p'}, {"util", 1, 0, 'u'},
        {"seconds", 1, 0, 's'}, {"warmup", 1, 0, 'w'},   {"use", 1, 0, 'n'},       {"rank", 1, 0, 'r'},
        {"tag", 1, 0, 't'},     {"exit", 1, 0, 'x'},     {"graphics", 0, 0, 'G'},  {"doubling", 0, 0, 'D'},
        {"ignore-cap", 0, 0, 'I'}, {"late-mib", 1, 0, 'l'}, {0},
    };
    double seconds = 1, warmup = 0;
    long long mib = 1024, grow_mib = 0, late_mib = 0, spike_mib = -1;
    int util = 50, use = 0, code = 0, graphics = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'm': mib = atoll(optarg); break;
        case 'g': grow_mib = atoll(optarg); break;
        case 'l': late_mib = atoll(optarg); break;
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
    need_mib = most(most(mib, grow_mib), late_mib) + (graphics ? 0 : sim_context_bytes() / MIB);
    count = first < sim_device_count() ? least(sim_device_count() - first, use ?: MAX_GPUS) : 0;
    read_cap();

    sim_record("start", tag, first, count, need_mib);
    int started = cuInit(0);
    check(started ?: count ? SIM_OK : SIM_NO_DEVICE, started && started != SIM_NO_DEVICE ? "no-driver" : "no-gpu");
    if (warmup) usleep(warmup * 1e6);
    pthread_t follower;
    follow_allowance();
    report();
    if (*allowance) pthread_create(&follower, NULL, keep_following, NULL);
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
    double late_s = late_mib ? seconds / 5 : 0;
    check(sim_work(first, count, util, seconds / 2 - late_s), "lost");
    if (late_mib) hold(late_mib * MIB);
    check(sim_work(first, count, util, late_s), "lost");
    finish("end", code);
}
