/* Loaded into each process of a job through LD_PRELOAD. If the process is Python, this puts gpuq's start-up hook
 * first on PYTHONPATH again, since a script that runs `PYTHONPATH=src python train.py` has taken it off. */
#include <stdlib.h>
#include <string.h>

/* Null in any program but Python. */
extern const char *Py_GetVersion(void) __attribute__((weak));

/* Without this, a program built with AddressSanitizer refuses to start under any preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

__attribute__((constructor)) static void restore_hook(void) {
    if (!Py_GetVersion) return;
    const char *hook = getenv("GPUQ_JOB_HOOK"), *path = getenv("PYTHONPATH");
    if (!hook) return;
    if (!path) path = "";
    size_t length = strlen(hook);
    if (!strncmp(path, hook, length) && (path[length] == ':' || !path[length])) return;

    char *joined = malloc(length + strlen(path) + 2);
    if (!joined) return;
    strcpy(joined, hook);
    /* An empty entry would put the working directory on the path. */
    if (*path) strcat(strcat(joined, ":"), path);
    setenv("PYTHONPATH", joined, 1);
    free(joined);
}
