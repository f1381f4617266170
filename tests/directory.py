"""A stand-in for a directory server, which only one box's daemon uses."""

import json
import os

from tests.box import until

# Wraps pwd and grp. An entry of the file that is "hang" blocks until it changes, and one that is null is not found.
_SITECUSTOMIZE = """
import sys

if "gpuq.daemon" in sys.orig_argv:
    import grp, json, pathlib, pwd, time
    from gpuq.host import accounts

    accounts.FRESH_S = 0.3
    folder = pathlib.Path(__file__).parent

    def wrap(module, function):
        real = getattr(module, function)

        def look_up(key):
            entry = f"{function} {key}"
            with open(folder / "asked", "a") as asked:
                print(entry, file=asked)
            while (name := json.loads((folder / "entries").read_text()).get(entry, "")) == "hang":
                time.sleep(0.02)
            if name is None:
                raise KeyError(key)
            found = real(key)
            return type(found)((name or found[0], *found[1:]))

        setattr(module, function, look_up)

    wrap(pwd, "getpwuid"), wrap(pwd, "getpwnam"), wrap(grp, "getgrgid")
"""

HANG, ABSENT, REAL = "hang", None, ""


class Directory:
    def __init__(self, box):
        self._folder, self._entries = box.folder / "directory", {}
        self._names = box.home.private / "names.json"
        self._folder.mkdir()
        (self._folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        (self._folder / "asked").touch()
        self.answer(REAL)
        paths = [str(self._folder), box.environment.get("PYTHONPATH")]
        box.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def answer(self, name, *entries):
        """For example `answer("alice", "getpwuid 1")`."""
        self._entries |= dict.fromkeys(entries, name)
        (self._folder / "new").write_text(json.dumps(self._entries))
        (self._folder / "new").replace(self._folder / "entries")

    def wait_until_known(self, name):
        until(lambda: self._names.exists() and f'"{name}"' in self._names.read_text(), f"the daemon to learn of {name}")

    def asked(self, entry):
        return (self._folder / "asked").read_text().splitlines().count(entry)
