"""Which commands there are, known without loading any."""

# By panel of --help: each command, the module that has a function or a group of that name, and its line in --help.
PANELS = {
    "Queue": {
        "submit": ("submit", "Queue a command, a sweep or a Slurm script."),
        "run": ("run", "Wait for a GPU, then run a command in this terminal."),
        "cancel": ("change", "Stop jobs, or take them out of the queue."),
        "hold": ("change", "Keep waiting jobs from starting."),
        "release": ("change", "Let held jobs start."),
        "edit": ("change", "Change what a job asks for."),
        "rerun": ("submit", "Queue an ended job or sweep again."),
        "wait": ("wait", "Wait for jobs or sweeps to end."),
    },
    "Look": {
        "status": ("status", "List the GPUs and the jobs."),
        "show": ("show", "Show why a job waits or what it used, or a sweep's jobs."),
        "logs": ("logs", "Print a job's output."),
        "usage": ("usage", "Draw a job's GPU use over time."),
        "report": ("report", "Show what each person has used."),
        "check": ("check", "Test whether that much GPU memory is free now."),
        "top": ("top", "Watch the GPUs and the jobs, live."),
        "web": ("web", "Serve a dashboard, and metrics for Prometheus."),
    },
    "Operate": {
        "daemon": ("daemon", "Start or stop the daemon."),
        "install": ("install", "Serve every user of this machine from systemd, or upgrade."),
        "uninstall": ("install", "Remove the services, and keep the history."),
        "doctor": ("doctor", "Check this machine and its queue."),
        "drain": ("drain", "Start no more jobs, on one GPU or on all."),
        "resume": ("drain", "Start jobs again after a drain."),
        "retire": ("drain", ""),  # unlisted, since a lab with one machine need not know of it
    },
}
MODULES = {name: module for commands in PANELS.values() for name, (module, _) in commands.items()}
