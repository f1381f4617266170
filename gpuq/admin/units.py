"""The files that an install writes, made from those in systemd/."""

import os
import re
import sys
from pathlib import Path

from gpuq.errors import Refused
from gpuq.home import under_umask
from gpuq.host.systemd import DAEMON_UNIT

SYSTEM_UNITS = Path("/etc/systemd/system")
_SYSTEM_PATH = ("/usr/sbin", "/usr/bin", "/sbin", "/bin")


def user_unit() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".config") / "systemd/user" / DAEMON_UNIT


def template(name: str) -> str:
    """A wheel has the folder inside this package, and a checkout has it at the top."""
    here = Path(__file__).parent
    folder = here / "systemd" if (here / "systemd").is_dir() else here.parent.parent / "systemd"
    return (folder / name).read_text()


def render(name: str, home: Path, redis: Path) -> str:
    values = {
        "PYTHON": sys.executable,
        "HOME": str(home),
        "HOST": os.uname().nodename,
        "REDIS": str(redis),
        "PATH": ":".join(dict.fromkeys([str(redis.parent), *_SYSTEM_PATH])),
    }
    for value in values.values():
        if re.search(r"""["'\\$%]""", value) or not value.isprintable():
            raise Refused(f"systemd would misread {value!r}: use a path with no quote, backslash, $ or %.")
    return re.sub("@([A-Z]+)@", lambda match: values[match[1]], template(name))


def write(path: Path, text: str) -> None:
    """Replaces the file atomically, and makes it readable by all whatever the umask."""
    with under_umask(0o022):
        path.parent.mkdir(parents=True, exist_ok=True)
        written = path.with_name(f".{path.name}.new")
        written.write_text(text)
        written.replace(path)
