"""Runs a HyperQueue server and one worker. Usage: serve_hyperqueue.py CARDS"""

import signal
import sys
from pathlib import Path

from hyperqueue.cluster import LocalCluster, WorkerConfig

cluster = LocalCluster(str(Path("server").resolve()), WorkerConfig(cores=int(sys.argv[1])))
Path("ready").touch()
signal.pause()
