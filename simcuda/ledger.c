/* A line in the box's ledger when a process creates its first context, and one when it exits. */
#include "simcuda.h"
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;
static unsigned devices;
static u64 peak_bytes;

static void record(const char *event) {
    driver.sim_record_set(event, getenv("SIMCUDA_TAG") ?: "", devices, peak_bytes / MIB);
}

void note_held(int device, u64 bytes) {
    pthread_mutex_lock(&mutex);
    devices |= 1u << device;
    if (bytes > peak_bytes) peak_bytes = bytes;
    if (!started_in) {
        started_in = getpid();
        record("start");
    }
    pthread_mutex_unlock(&mutex);
}

/* A forked child inherits these variables, but not the GPUs. */
__attribute__((destructor)) static void record_end(void) {
    if (!started_in || started_in != getpid()) return;
    started_in = -1;
    record("end");
}

/* The children of Python's multiprocessing leave this way, which runs no destructors. */
void _exit(int code) {
    record_end();
    for (;;) syscall(SYS_exit_group, code);
}
