"""What a training script says when it is done, for the test to compare with gpuq's figures."""

import json
import os

import torch


def report():
    device = torch.cuda.current_device()
    total_mib = torch.cuda.get_device_properties(device).total_memory >> 20
    figures = {
        "pid": os.getpid(),
        "rank": int(os.environ.get("RANK", 0)),
        "cap_mib": round(torch.cuda.get_per_process_memory_fraction(device) * total_mib),
        "tensors_mib": torch.cuda.max_memory_allocated(device) >> 20,
    }
    try:
        # More than the job reserved, and less than the card has free.
        torch.empty(int(os.environ["TOO_MUCH_MIB"]) << 20, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        figures["refusal"] = str(error)
    # One write, so that two ranks' lines do not mix.
    os.write(1, f"\nreport {json.dumps(figures)}\n".encode())
