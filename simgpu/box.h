/* The simulated machine's state, which NVML (nvml.c) reads and the CUDA driver (driver.c) changes.
 *
 * BOX/devices    one GPU a line: total MiB, reserved MiB, name
 * BOX/procs/PID  what that process holds; it counts while the process keeps it locked,
 *                so memory comes back however the process ends
 * BOX/clients    locked, shared, by every process that has the driver open
 * BOX/host-proc  only inside a container, where the host's /proc is mounted on it
 * BOX/faults/X   fault X is on while the file exists
 *
 * A GPU's slot is its line in BOX/devices. It never changes, unlike its index.
 */
#include "driver.h"
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define MAX_PROCS 512
/* NVML gives utilisation as a mean over the last 1/6 s to 1 s. */
#define UTIL_WINDOW_S 0.5
/* The file of a process that has ended is kept this long, since its samples stay in NVML's buffer. */
#define KEPT_S 3
#define OPEN_S_A_GPU 3

typedef struct { u64 total, reserved; char name[64], uuid[48]; } Gpu;
typedef struct {
    u64 bytes[MAX_GPUS];
    unsigned util[MAX_GPUS], pid, graphics;
    double busy_from, busy_until; /* its latest stretch of work */
    int alive;                    /* set by the reader */
} Proc;
typedef struct { u64 bytes; unsigned util, busy, computing; } Load;

static char box[PATH_MAX];

/* This library is in BOX/lib, so a process finds its machine whatever its environment, and a box can be copied. */
__attribute__((constructor)) static void find_box(void) {
    Dl_info self;
    if (!dladdr(box, &self) || !realpath(self.dli_fname, box)) abort();
    for (int level = 0; level < 2; level++) *strrchr(box, '/') = 0;
}

/* The result lasts until this thread's next call. */
__attribute__((format(printf, 1, 2))) static const char *in_box(const char *format, ...) {
    static __thread char path[2 * PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + sprintf(path, "%s/", box), PATH_MAX, format, arguments);
    va_end(arguments);
    return path;
}

static int fault(const char *name) { return !access(in_box("faults/%s", name), F_OK); }
static int gpu_fault(const char *name, int slot) { return !access(in_box("faults/%s-%d", name, slot), F_OK); }
static int is_lost(int slot) { return gpu_fault("lost", slot) || gpu_fault("gone", slot); }

/* The driver knows a process by its pid on the host. */
static inline int host_pid(void) {
    char text[16] = "";
    return readlink(in_box("host-proc/self"), text, sizeof text - 1) > 0 ? atoi(text) : getpid();
}

/* In a container, NVIDIA's toolkit leaves only the GPUs that this variable names. */
static inline int is_hidden(const Gpu *gpu) {
    const char *given = getenv("NVIDIA_VISIBLE_DEVICES") ?: "";
    return !access(in_box("host-proc/self"), F_OK) && strcmp(given, "all") && !strstr(given, gpu->uuid);
}

static int read_gpus(Gpu *gpus) {
    FILE *file = fopen(in_box("devices"), "re");
    if (!file) return -1;
    unsigned box_id = 0;
    for (const char *c = box; *c; c++) box_id = box_id * 31 + *c;
    FILE *serial = fopen(in_box("serial"), "re");
    if (serial) {
        if (fscanf(serial, "%x", &box_id) != 1) box_id = 0;
        fclose(serial);
    }
    int n = 0;
    for (Gpu *g = gpus; n < MAX_GPUS; g++, n++) {
        if (fscanf(file, "%llu %llu %63[^\n]", &g->total, &g->reserved, g->name) != 3) break;
        g->total *= MIB;
        g->reserved *= MIB;
        unsigned scrambled = (n + 1) * 0x9e3779b1u; /* CUDA accepts a UUID's prefix, so prefixes differ */
        snprintf(g->uuid, sizeof g->uuid, "GPU-%08x-5111-4000-8000-%012x", scrambled, box_id);
    }
    fclose(file);
    return n;
}

/* Closing the descriptor lets go of the driver. With no persistence mode, its first client has to set up every GPU. */
static int open_driver(int gpu_count) {
    int fd = open(in_box("clients"), O_RDONLY | O_CLOEXEC);
    if (fault("slow-open") && !flock(fd, LOCK_EX | LOCK_NB)) sleep(OPEN_S_A_GPU * gpu_count);
    flock(fd, LOCK_SH);
    return fd;
}

/* The living, and those that worked on a GPU just before they ended. */
static int read_procs(Proc *procs) {
    DIR *dir = opendir(in_box("procs"));
    if (!dir) return 0;
    int n = 0;
    for (struct dirent *entry; n < MAX_PROCS && (entry = readdir(dir));) {
        if (entry->d_name[0] == '.') continue;
        int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        struct flock lock = {.l_type = F_RDLCK};
        Proc *p = procs + n;
        /* In this order, since a process locks its file before it writes to it. */
        if (read(fd, p, sizeof *p) == sizeof *p && !fcntl(fd, F_OFD_GETLK, &lock)) {
            p->alive = lock.l_type != F_UNLCK;
            if (p->alive || now() - p->busy_until < KEPT_S) n++;
            else unlinkat(dirfd(dir), entry->d_name, 0);
        }
        close(fd);
    }
    closedir(dir);
    return n;
}

/* What is on one GPU now: its memory, and the sum of the solo utilisations of the processes at work. */
static Load load_on(int slot, const Proc *procs, int n) {
    Load load = {0};
    double at = now();
    for (const Proc *p = procs; p < procs + n; p++) {
        if (!p->alive || !p->bytes[slot]) continue;
        load.bytes += p->bytes[slot];
        load.computing += !p->graphics;
        if (p->util[slot] && p->busy_until > at) load.util += p->util[slot], load.busy++;
    }
    return load;
}
