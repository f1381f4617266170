import os
import shutil
import tempfile
from pathlib import Path

import pytest

from gpuq.admin.trust import require_trusted
from gpuq.errors import Refused

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="making root's files takes root")


@pytest.fixture
def top():
    """An environment whose interpreter and one module are links to elsewhere. pytest's own folder is private."""
    top = Path(tempfile.mkdtemp(prefix="gpuq-test-"))
    for name in ("env/lib/module.py", "base/python", "elsewhere/linked.py"):
        (top / name).parent.mkdir(parents=True)
        (top / name).touch()
    (top / "hop").mkdir()
    for path in (top, *top.rglob("*")):
        path.chmod(0o644 if path.suffix == ".py" else 0o755)
    (top / "hop/python").symlink_to("../base/python")
    (top / "env/python").symlink_to(top / "hop/python")
    (top / "env/lib/linked.py").symlink_to(top / "elsewhere/linked.py")
    (top / "env/lib64").symlink_to("lib")
    (top / "env/loop").symlink_to("loop")
    require_trusted([top / "env"], readable=True)
    yield top
    shutil.rmtree(top)


PARTS = [".", "env/lib", "env/lib/module.py", "hop", "base/python", "elsewhere/linked.py"]


@pytest.mark.parametrize("name", PARTS)
def test_a_part_that_a_user_owns_is_refused(top, name):
    shutil.chown(top / name, "nobody")
    with pytest.raises(Refused, match=f"{top / name} belongs to nobody.*sudo scripts/install"):
        require_trusted([top / "env"], readable=False)


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_a_part_that_others_can_write_is_refused_with_the_fix(top, name, mode):
    (top / name).chmod(mode)
    with pytest.raises(Refused, match=f"`sudo chmod go-w {top / name}`"):
        require_trusted([top / "env"], readable=False)


@pytest.mark.parametrize("name", PARTS)
def test_a_part_that_users_cannot_read_is_refused_if_they_need_it(top, name):
    (top / name).chmod(0o700)
    require_trusted([top / "env"], readable=False)
    with pytest.raises(Refused, match=rf"`sudo chmod o\+rX {top / name}`"):
        require_trusted([top / "env"], readable=True)


def test_bytecode_need_not_be_readable_but_must_be_roots(top):
    (top / "env/lib/__pycache__").mkdir(0o700)
    (bytecode := top / "env/lib/__pycache__/module.pyc").touch(0o600)
    require_trusted([top / "env"], readable=True)
    shutil.chown(bytecode, "nobody")
    with pytest.raises(Refused, match="belongs to nobody"):
        require_trusted([top / "env"], readable=True)


def test_a_sticky_folder_protects_only_what_is_already_in_it(top):
    top.chmod(0o1777)
    require_trusted([top / "env"], readable=True)
    with pytest.raises(Refused, match="can write"):
        require_trusted([top / "python311.zip"], readable=True)
