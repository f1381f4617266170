"""An executor's pickles, in a private folder beside the logs, where every host that shares the home folder finds it."""

import fcntl
import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle

from gpuq.api.calls.gpuq_call import CALLS_FOLDER, DRIVER_FILE, guard_command
from gpuq.api.calls.words import digest
from gpuq.home import Home
from gpuq.submission.command import make_private_folder

IDS_FILE = "ids"
# A shell does the waiting, so that the guard costs next to nothing until the driver dies and the pipe closes.
_GUARD = 'trap "" HUP INT TERM; read -r _; exec "$@"'

type Arguments = tuple[Sequence[object], Mapping[str, object]]


class CallPickler:
    """Pickles a function once, and then the arguments of any number of jobs.

    Each is pickled as if right after the function. So an object that both refer to, such as a model in a global and
    in an optimizer, is still one object in the job.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._buffer = io.BytesIO()
        self._pickler = cloudpickle.Pickler(self._buffer)
        self.function = pickle.dumps(list(map(os.fspath, sys.path))) + self._dump(function)
        self._memo = self._pickler.memo.copy()

    def arguments(self, calls: Sequence[Arguments]) -> bytes:
        self._pickler.memo = self._memo
        return self._dump(calls)

    def _dump(self, value: object) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._pickler.dump(value)
        return self._buffer.getvalue()


class CallFiles:
    """The folder exists only between `open` and `close`. Files are named for their content, and so shared."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.folder = home.log_folder / CALLS_FOLDER / os.urandom(8).hex()
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._descriptors: list[int] = []

    def open(self) -> None:
        with ExitStack() as undo:
            make_private_folder(self.folder)
            undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
            undo.callback(self.close_descriptors)
            self._descriptors.append(driver := os.open(self.folder / DRIVER_FILE, os.O_RDWR | os.O_CREAT, 0o600))
            with suppress(OSError):  # without locks, the job cannot take one either
                fcntl.flock(driver, fcntl.LOCK_EX)
            os.write(driver, os.uname().nodename.encode())
            self._start_guard(undo)
            self._undo = undo.pop_all()

    def _start_guard(self, undo: ExitStack) -> None:
        reading, writing = os.pipe()
        self._descriptors.append(writing)
        variables = {"GPUQ_HOME": str(self._home.folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with open(reading, "rb") as stdin:
            # In a session of its own, since Jupyter ends a kernel's whole process group.
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "gpuq-guard", *guard_command(str(self.folder))],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | variables,
                start_new_session=True,
            )

        @undo.callback
        def dismiss() -> None:
            guard.kill()
            guard.wait()

    def close(self) -> None:
        self._users.clear()
        self._undo.close()

    def close_descriptors(self) -> None:
        """A forked child calls this too, or the driver would seem to live for as long as the child does."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def add(self, content: bytes) -> str:
        """Returns the file's name. Each of its users must `drop` it."""
        name = digest(content)
        with self._lock:
            if not self._users[name]:
                with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(content)
            self._users[name] += 1
        return name

    def share(self, name: str) -> str:
        with self._lock:
            self._users[name] += 1
        return name

    def drop(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._users[name] -= 1
                if self._users[name] <= 0:
                    del self._users[name]
                    with suppress(OSError):
                        (self.folder / name).unlink()

    def note_submitted(self, any_id: int) -> None:
        with open(self.folder / IDS_FILE, "a") as file:
            print(any_id, file=file)


def submitted_ids(folder: Path) -> list[int]:
    with suppress(OSError):
        return [int(line) for line in (folder / IDS_FILE).read_text().splitlines(keepends=True) if line[-1] == "\n"]
    return []
