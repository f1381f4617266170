"""Queues many jobs from one process. Usage: submit_gpuq.py JSON    a list of [argv, mem]"""

import json
import sys

import gpuq

for argv, mem in json.loads(sys.argv[1]):
    gpuq.submit(argv, mem=mem)
