"""The script that a call's job runs: `gpuq_call.py FUNCTION FUNCTION_FILE ARGUMENTS_FILE ...`.

Each call pays for what this imports, so it imports nothing of gpuq, and cloudpickle only if the call needs it.
The scheduler knows this file's name, and takes the word after it as the program to learn about.
"""

import fcntl
import io
import os
import pickle
import sys
from types import FunctionType
lazy import signal
lazy import traceback

CALLS_FOLDER = "calls"  # in the log folder, with a folder for each executor
FOLDER_VARIABLE = "GPUQ_CALLS"
DRIVER_FILE = "driver"  # has the driver's host name, and is locked for as long as the driver lives
_RUNNING_VARIABLE = "GPUQ_CALL_RUNNING"


def outcome_name(job_id: int | str) -> str:
    return f"outcome-{job_id}"


def guard_command(folder: str) -> list[str]:
    return [sys.executable, "-P", "-m", "gpuq.api.calls.guard", folder]


def driver_is_gone(folder: str) -> bool:
    """A driver on another host counts as alive, since not every file system shares its locks."""
    try:
        with open(os.path.join(folder, DRIVER_FILE)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return file.read() == os.uname().nodename
    except OSError as error:
        return isinstance(error, FileNotFoundError)


class _Reader:
    """Lets one unpickler read two files, since the arguments can refer to objects in the function's pickle."""

    file: io.BufferedReader

    def read(self, size: int = -1) -> bytes:
        return self.file.read(size)

    def readinto(self, buffer: memoryview) -> int:
        return self.file.readinto(buffer)

    def readline(self) -> bytes:
        return self.file.readline()


def _share_main_with_children() -> None:
    """A DataLoader's workers cannot import the classes of the caller's script or notebook, so they get copies."""
    from multiprocessing.reduction import ForkingPickler

    def by_value(_: object, value: object) -> object:
        if not (isinstance(value, type | FunctionType) and value.__module__ == "__main__"):
            return NotImplemented
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(value),)

    ForkingPickler.reducer_override = by_value  # type: ignore[method-assign, assignment]


def _call(folder: str, function_name: str, arguments_name: str) -> list[object]:
    reader = _Reader()
    unpickler = pickle.Unpickler(reader)
    with open(os.path.join(folder, function_name), "rb") as reader.file:
        sys.path[:] = pickle.load(reader)
        function = unpickler.load()
    with open(os.path.join(folder, arguments_name), "rb") as reader.file:
        calls = unpickler.load()
    del unpickler  # it would keep every object alive
    if "cloudpickle" in sys.modules:
        _share_main_with_children()
    return [function(*args, **kwargs) for args, kwargs in calls]


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        import cloudpickle

        return bytes(cloudpickle.dumps(value))


def _save(path: str, failure: str | None, value: bytes) -> None:
    """The traceback's text comes first, so that it can be read even if the exception cannot."""
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        pickle.dump(failure, file)
        file.write(value)
    os.rename(f"{path}.new", path)


def main() -> int:
    folder, job_id = os.environ[FOLDER_VARIABLE], os.environ["GPUQ_JOB_ID"]
    if driver_is_gone(folder):
        print("gpuq: the program that made this call has ended, or its files are not on this host.", file=sys.stderr)
        if os.path.isdir(folder):
            # Its guard has not cancelled its calls yet, or went down with the machine.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.execv(sys.executable, guard_command(folder))
        return 1
    # Lightning starts its other ranks by running this command again, and only the first one answers.
    answers = os.environ.get(_RUNNING_VARIABLE) != job_id
    os.environ[_RUNNING_VARIABLE] = job_id
    path, pid = os.path.join(folder, outcome_name(job_id)), os.getpid()
    if answers and os.path.exists(path):  # of an earlier attempt
        os.unlink(path)
    failure = None
    try:
        results = _call(folder, *sys.argv[2:4])
        value = _pickled(results) if answers else b""
    except BaseException as error:
        failure = "".join(traceback.format_exception(error))
        sys.stderr.write(failure)  # gpuq finds out-of-memory in the log
        try:
            value = _pickled(error)
        except Exception:
            value = b""
    if answers and os.getpid() == pid:
        _save(path, failure, value)
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
elif __name__ == "__mp_main__":  # in a process that the call has started, for what it sends back
    _share_main_with_children()
