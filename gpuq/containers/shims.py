"""Where gpuq's shims are, and where the engines are that they stand in front of."""

import os
from collections.abc import Mapping

# Each has a folder of its own, so that a job does not find an engine that the machine lacks.
SHIMS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")
ENGINES = ("docker", "podman", "apptainer", "singularity")


def find_engine(name: str, environment: Mapping[str, str]) -> str | None:
    """The real program. If a script has overwritten PATH, it is the one that the job had at its start."""
    for folder in environment.get("PATH", os.defpath).split(os.pathsep):
        path = os.path.join(folder, name)
        if os.path.isfile(path) and not os.path.isfile(os.path.join(folder, "../shim")):
            return os.path.abspath(path)
    return environment.get(engine_variable(name))


def engine_variable(engine: str) -> str:
    return f"GPUQ_JOB_ENGINE_{engine.upper()}"
