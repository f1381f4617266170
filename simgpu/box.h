/* The simulated machine's state, read by the driver (nvml.c) and the job (simjob.c).
 *
 * BOX/devices    one GPU a line: total MiB, reserved MiB, name
 * BOX/procs/PID  what that process holds; it counts while the process keeps it locked,
 *                so memory comes back however the process ends
 * BOX/faults/X   fault X is on while the file exists
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_GPUS 16
#define MAX_PROCS 512
#define MIB (1024ULL * 1024)

typedef unsigned long long u64;
typedef struct { u64 total, reserved; char name[64], uuid[48]; } Gpu;
typedef struct { u64 bytes[MAX_GPUS]; unsigned util[MAX_GPUS], pid, graphics; } Proc;
typedef struct { u64 bytes; unsigned util, count; } Load;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static int fault(const char *name) {
    char path[512];
    snprintf(path, sizeof path, BOX "/faults/%s", name);
    return access(path, F_OK) == 0;
}

static int is_lost(int gpu) {
    char name[32];
    snprintf(name, sizeof name, "lost-%d", gpu);
    return fault(name);
}

static int read_gpus(Gpu *gpus) {
    FILE *file = fopen(BOX "/devices", "re");
    if (!file) return -1;
    int n = 0;
    for (Gpu *g = gpus; n < MAX_GPUS; g++, n++) {
        if (fscanf(file, "%llu %llu %63[^\n]", &g->total, &g->reserved, g->name) != 3) break;
        g->total *= MIB;
        g->reserved *= MIB;
        unsigned scrambled = (n + 1) * 0x9e3779b1u; /* CUDA accepts a UUID's prefix, so prefixes differ */
        snprintf(g->uuid, sizeof g->uuid, "GPU-%08x-5111-4000-8000-%012x", scrambled, BOX_ID);
    }
    fclose(file);
    return n;
}

static int read_procs(Proc *procs) {
    DIR *dir = opendir(BOX "/procs");
    if (!dir) return 0;
    int n = 0;
    for (struct dirent *entry; n < MAX_PROCS && (entry = readdir(dir));) {
        if (entry->d_name[0] == '.') continue;
        int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        struct flock lock = {.l_type = F_RDLCK};
        fcntl(fd, F_OFD_GETLK, &lock);
        if (lock.l_type != F_UNLCK && read(fd, procs + n, sizeof *procs) == sizeof *procs) n++;
        close(fd);
    }
    closedir(dir);
    return n;
}

/* Memory held on one GPU, and the sum of its processes' solo utilisations. */
static Load load_on(int gpu, const Proc *procs, int n) {
    Load load = {0};
    for (const Proc *p = procs; p < procs + n; p++) {
        load.bytes += p->bytes[gpu];
        load.util += p->util[gpu];
        load.count += p->util[gpu] > 0;
    }
    return load;
}
