"""Records check what they are given, when the code runs and when mypy reads it."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from gpuq.errors import Refused
from gpuq.models.job import Job, Route
from gpuq.models.request import Resources
from gpuq.models.views import Fit
from gpuq.protocol import Check
from tests.box import ROOT
from tests.scheduler.attempts import job


@pytest.mark.parametrize("changes", [{"ram_mb": 5}, {"gpus": "two"}, {"gpus": -1}])
def test_a_wrong_name_type_or_value_is_refused(changes):
    with pytest.raises(ValidationError):
        Resources().but(**changes)
    with pytest.raises(ValidationError):
        Resources(**changes)


@pytest.mark.extended
def test_mypy_knows_the_fields_of_a_copy(tmp_path):
    code = "from gpuq.models.request import Resources\nResources().but(ram_mb=5)\nResources().but(gpus='two')"
    (tmp_path / "copies.py").write_text(code + "\nResources().but(gpus=2)")
    command = [sys.executable, "-m", "mypy", tmp_path / "copies.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line] == ["2", "3"], done


def test_a_stored_record_keeps_format_1s_names_and_may_have_later_fields():
    record = job(route=Route(origin="a"))
    assert b'"trip":{"origin":"a"' in record.encode()
    assert (
        Job.decode(record.encode().replace(b'"origin"', b'"later":1,"origin"').replace(b"{", b'{"later":1,', 1))
        == record
    )


def test_the_daemon_refuses_a_request_with_a_field_that_it_does_not_know(box):
    class Later(Resources):
        pause_s: int = 0

    later_check = type("Check", (Check,), {"__annotations__": {"resources": Later}, "__module__": __name__})
    assert box.ask(later_check(resources=Later(mem_mib=1024)), Fit).fits
    with pytest.raises(Refused, match=r"knows no resources\.pause_s"):
        box.ask(later_check(resources=Later(mem_mib=1024, pause_s=5)), Fit)
