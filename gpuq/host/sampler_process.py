"""The sampler's child: a line of JSON for each line that it is sent. It can hang or die alone."""

import json
import signal
import sys
from dataclasses import asdict

from gpuq.host.nvml import Driver


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # it goes quietly with a daemon that was killed
    driver = Driver()
    print(flush=True)
    for _ in driver.set_up_gpus():
        print(flush=True)
    for _ in sys.stdin.buffer:
        print(json.dumps(asdict(driver.read())), flush=True)


if __name__ == "__main__":
    main()
