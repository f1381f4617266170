"""Directives and what they come to. test_real_sbatch.py holds the same table against Slurm."""

# Directives, one to a line; then the name, minutes, GPUs, CPUs and MiB of RAM that differ from the defaults.
ACCEPTED = [
    ("--job-name=train", {"name": "train"}),
    ("--job-name train   # a comment", {"name": "train"}),
    ("-Jtrain -t00:10:00 -N1", {"name": "train", "minutes": 10}),
    (' --job-name="two words"', {"name": "two words"}),
    ("-J 'a#b'", {"name": "a#b"}),
    ("-J a#b", {"name": "a"}),
    ("-J a\\#b", {"name": "a#b"}),
    ("-J $USER", {"name": "$USER"}),
    ("-J first\n\n-J second", {"name": "second"}),
    ("--job=short --cpus-per-t 2", {"name": "short", "cpus": 2}),
    ("--time=15", {"minutes": 15}),
    ("--time=3:00", {"minutes": 3}),
    ("--time=1:30", {"minutes": 2}),
    ("--time 24:0:00", {"minutes": 1440}),
    ("-t 72:00:00", {"minutes": 4320}),
    ("--time=0-3", {"minutes": 180}),
    ("--time=0-00:30", {"minutes": 30}),
    ("--time=3-00:00:01", {"minutes": 4321}),
    ("--time=0", {}),
    ("--time=UNLIMITED", {}),
    ("--gres=gpu", {"gpus": 1}),
    ("--gres=gpu:2", {"gpus": 2}),
    ("--gres=gpu:0", {}),
    ("--gres gpu:a100", {"gpus": 1}),
    ("--gres=gpu:a100:3", {"gpus": 3}),
    ("--gpus=2", {"gpus": 2}),
    ("-G a100:1", {"gpus": 1}),
    ("--gpus-per-node=4 --nodes=1", {"gpus": 4}),
    ("--gpus-per-task=1 --ntasks=2", {"gpus": 2, "cpus": 2}),
    ("--gpus-per-task=a100:2\n--ntasks=1", {"gpus": 2}),
    ("--ntasks-per-gpu=2 -n 4", {"gpus": 2, "cpus": 4}),
    ("--ntasks-per-gpu=2 --gpus=2", {"gpus": 2, "cpus": 4}),
    ("--gpus=2 --cpus-per-gpu=3", {"gpus": 2, "cpus": 6}),
    ("--mem=1400", {"ram_mib": 1400}),
    ("--mem=2g", {"ram_mib": 2048}),
    ("--mem=1gb", {"ram_mib": 1024}),
    ("--mem=0", {}),
    ("--mem-per-cpu=256M -c 4", {"cpus": 4, "ram_mib": 1024}),
    ("--mem-per-cpu=100 --ntasks-per-node=2 -c 2", {"cpus": 4, "ram_mib": 400}),
    ("--mem-per-gpu=1G --gres=gpu:2", {"gpus": 2, "ram_mib": 2048}),
    ("--nodes=1-2 --requeue --nice --mail-type=END --gpu-bind none --gpus 1", {"gpus": 1}),
]
DEFAULTS = {"name": "job.sh", "minutes": None, "gpus": 0, "cpus": 1, "ram_mib": None}

# Directives, and part of the refusal.
REFUSED = [
    ("--job-name='open", "never closed"),
    ("--job-name=two words", "'words' is not an option"),
    ("\u2014job-name=x", "typographic dash"),
    ("--time = 10", "spaces around"),
    ("--time=2h", "Slurm's forms"),
    ("--time", "has no value"),
    ("--gers=gpu:1", "write --gres"),
    ("--gpu=1", "--gpus"),
    ("--gres=gpu=1", "write it like gpu:2"),
    ("--mem=lots", "not a size"),
    ("--array=5-1", "upward"),
    ("--signal=B:NOPE@10", "B:USR1@120"),
    ("--nodes=4", "4 nodes"),
    ("--open-mode=sideways", "append or truncate"),
]


def script_with(directives, body="true"):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in directives.split("\n")), body, ""])
