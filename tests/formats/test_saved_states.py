"""What any released gpuq stored opens whole."""

import json
import shutil
import time

import pytest

from gpuq.models.views import Samples
from gpuq.protocol import ReadSamples
from gpuq.store.records import STATE_FORMAT
from tests.formats.save import SAVED, answers, besides_jobs

# These say how things stand now, or who is asking, and are not stored.
OF_THE_MOMENT = {"holders", "starts_at", "instead", "mine", "advice", "place"}
STATES = sorted(path.parent.name for path in SAVED.glob("*/answers.json"))


def test_each_format_has_a_saved_state():
    assert {int(name) for name in STATES} == set(range(1, STATE_FORMAT + 1))


@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_opens_whole(make_box, name):
    box = make_box()
    shutil.copytree(SAVED / name, box.home.folder, dirs_exist_ok=True)
    shutil.copy(SAVED / name / "serial", box.simgpu)  # bookings and drains name the GPUs by UUID
    box.home.folder.chmod(0o700)
    box.configure(history={"keep": "3650d"})
    expected = json.loads((box.home.folder / "answers.json").read_text())
    box.start()
    for then, now in zip(expected, answers(box, len(expected)), strict=True):
        ignored = OF_THE_MOMENT | ({"message"} if not then["ended_at"] else set())
        kept = {key: value for key, value in then.items() if key not in ignored | {"resources"}}
        assert {key: now[key] for key in kept} == kept
        assert now["resources"].items() >= then["resources"].items()

    ended_unseen = len(expected) + 1
    assert box.ended(ended_unseen).exit_code == 9
    assert max(row.job_mib or 0 for row in box.ask(ReadSamples(id=1), Samples).rows) == 3000
    then, now = json.loads((box.home.folder / "besides-jobs.json").read_text()), besides_jobs(box)
    assert (now["succeeded"], now["failed"]) == (then["succeeded"], then["failed"] + 1)
    assert now["runs"][: len(then["runs"])] == then["runs"]
    assert now["bookings"] == [booking for booking in then["bookings"] if booking[-1] > time.time()]

    found = json.loads(box.gpuq("history", "--all", "--json").stdout)["jobs"]
    jobs = [(view["id"], view["name"], view["state"], view["argv"]) for view in expected if "size" not in view]
    assert [(job["id"], job["name"], job["state"], job["argv"]) for job in found[:0:-1]] == jobs
    assert box.submit("--gpus", "0", "true") == ended_unseen + 1
