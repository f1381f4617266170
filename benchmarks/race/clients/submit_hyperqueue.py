"""HyperQueue's wheel has no command. Usage: submit_hyperqueue.py JSON    a list of [argv, cards]"""

import json
import os
import sys

from hyperqueue import Client, Job
from hyperqueue.ffi.protocol import ResourceRequest

client = Client("server")
for argv, cards in json.loads(sys.argv[1]):
    job = Job()
    job.program(
        argv,
        env=dict(os.environ),
        cwd=os.getcwd(),
        stdout="%{JOB_ID}.out",
        stderr="%{JOB_ID}.err",
        resources=ResourceRequest(cpus=cards),
    )
    client.submit(job)
