"""The parts behind `gpuq.Executor`, which runs calls of Python functions as jobs."""
