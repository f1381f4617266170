"""Queues many jobs from one process. Usage: submit_rq.py URL JSON    a list of argv"""

import json
import sys

from redis import Redis
from rq import Queue

queue = Queue(connection=Redis.from_url(sys.argv[1]))
for argv in json.loads(sys.argv[2]):
    queue.enqueue("subprocess.check_call", argv)
