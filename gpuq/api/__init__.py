"""The Python API, which `gpuq` exports."""
