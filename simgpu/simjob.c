/* A stand-in training job: it picks GPUs as CUDA would, takes memory, and works at the
 * speed its neighbours leave it. Each start and end is a line of BOX/ledger.jsonl. */
#include "box.h"
#include <getopt.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/stat.h>

#define TICK_S 0.02

static Gpu gpus[MAX_GPUS];
static int gpu_count, mine[MAX_GPUS], mine_count, held_fd = -1;
static Proc held, procs[MAX_PROCS];
static char held_path[512];
static const char *tag = "";
static u64 first_mib = 1024, grow_mib;

/* Share of its solo speed that each job keeps on a time-sliced GPU (see README.md). */
static double speed(Load load) {
    if (load.count <= 1) return 1;
    return 0.96 * (load.util > 100 ? 100.0 / load.util : 1);
}

static void record(const char *event) {
    char list[4 * MAX_GPUS] = "";
    for (int i = 0; i < mine_count; i++) sprintf(list + strlen(list), "%s%d", i ? "," : "", mine[i]);
    u64 peak_mib = grow_mib > first_mib ? grow_mib : first_mib;
    int fd = open(BOX "/ledger.jsonl", O_WRONLY | O_APPEND);
    dprintf(fd,
            "{\"t\":%.6f,\"event\":\"%s\",\"tag\":\"%s\",\"pid\":%d,\"uid\":%d,"
            "\"gpus\":[%s],\"mib\":%llu}\n",
            now(), event, tag, getpid(), getuid(), list, peak_mib);
    close(fd);
}

static _Noreturn void finish(const char *event, int code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    if (held_fd >= 0) unlink(held_path);
    record(event);
    exit(code);
}

/* With the fastest-first fault, indices follow NVML's only under CUDA_DEVICE_ORDER=PCI_BUS_ID. */
static int cuda_index(int index) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int by_bus = !fault("fastest-first") || (order && !strcmp(order, "PCI_BUS_ID"));
    return by_bus ? index : gpu_count - 1 - index;
}

static int find_gpu(const char *word) {
    for (int i = 0; i < gpu_count; i++)
        if (strlen(word) > 4 && !strncmp(word, gpus[i].uuid, strlen(word))) return i;
    char *end;
    long index = strtol(word, &end, 10);
    return end == word || *end || index < 0 || index >= gpu_count ? -1 : cuda_index(index);
}

static void choose_gpus(int wanted) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible) {
        /* Like CUDA, ignore the first entry that names no GPU and all that follow it. */
        char *word = strtok(strdup(visible), ",");
        for (int gpu; word && mine_count < MAX_GPUS && (gpu = find_gpu(word)) >= 0; word = strtok(NULL, ","))
            mine[mine_count++] = gpu;
    } else {
        for (; mine_count < gpu_count; mine_count++) mine[mine_count] = cuda_index(mine_count);
    }
    if (wanted && wanted < mine_count) mine_count = wanted;
}

/* Takes `bytes` on each of the job's GPUs, or dies. The lock keeps two jobs from taking the same room. */
static void hold(u64 bytes, unsigned util) {
    int lock_fd = open(BOX "/devices", O_RDONLY);
    flock(lock_fd, LOCK_EX);
    int n = read_procs(procs);
    for (int i = 0; i < mine_count; i++) {
        int gpu = mine[i];
        u64 others = load_on(gpu, procs, n).bytes - held.bytes[gpu];
        if (others && fault("exclusive-mode"))
            finish("busy", 1,
                   "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable\n");
        if (others + bytes + gpus[gpu].reserved > gpus[gpu].total)
            finish("oom", 1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate %llu.00 MiB.\n",
                   (bytes - held.bytes[gpu]) / MIB);
        held.bytes[gpu] = bytes;
        held.util[gpu] = util;
    }
    if (held_fd < 0) {
        held.pid = getpid();
        snprintf(held_path, sizeof held_path, BOX "/procs/%d", held.pid);
        unlink(held_path);
        held_fd = open(held_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
        if (held_fd < 0) finish("error", 2, "simjob: cannot create %s\n", held_path);
        fchmod(held_fd, 0644);
        fcntl(held_fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK});
    }
    pwrite(held_fd, &held, sizeof held, 0);
    close(lock_fd);
}

static void work(double solo_seconds) {
    for (double before = now(); solo_seconds > 0;) {
        int n = read_procs(procs);
        double rate = 1;
        for (int i = 0; i < mine_count; i++) {
            if (is_lost(mine[i])) finish("lost", 1, "RuntimeError: CUDA error: unspecified launch failure\n");
            double here = held.util[mine[i]] ? speed(load_on(mine[i], procs, n)) : 1;
            if (here < rate) rate = here;
        }
        usleep(1e6 * (solo_seconds / rate < TICK_S ? solo_seconds / rate : TICK_S));
        double after = now();
        solo_seconds -= (after - before) * rate;
        before = after;
    }
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"mib", 1, 0, 'm'}, {"grow-mib", 1, 0, 'g'}, {"util", 1, 0, 'u'}, {"seconds", 1, 0, 's'},
        {"warmup", 1, 0, 'w'}, {"use", 1, 0, 'n'}, {"tag", 1, 0, 't'}, {"exit", 1, 0, 'x'},
        {"graphics", 0, 0, 'G'}, {0},
    };
    double seconds = 1, warmup = 0;
    int util = 50, use = 0, code = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'm': first_mib = atoll(optarg); break;
        case 'g': grow_mib = atoll(optarg); break;
        case 'u': util = atoi(optarg); break;
        case 's': seconds = atof(optarg); break;
        case 'w': warmup = atof(optarg); break;
        case 'n': use = atoi(optarg); break;
        case 't': tag = optarg; break;
        case 'x': code = atoi(optarg); break;
        case 'G': held.graphics = 1; break;
        default: return 2;
        }
    }
    gpu_count = read_gpus(gpus);
    choose_gpus(use);
    record("start");
    if (fault("mismatch") || fault("no-driver"))
        finish("no-driver", 1,
               "RuntimeError: Error 803: unsupported display driver / cuda driver combination\n");
    if (!mine_count) finish("no-gpu", 1, "RuntimeError: No CUDA GPUs are available\n");
    if (warmup) usleep(warmup * 1e6);
    hold(first_mib * MIB, util);
    work(seconds / 2);
    if (grow_mib) hold(grow_mib * MIB, util);
    work(seconds / 2);
    finish("end", code, "");
}
