"""What any released gpuq stored opens whole."""

import json
import shutil

import pytest

from gpuq.models.base import FORMAT
from gpuq.models.views import Samples
from gpuq.protocol import ReadSamples
from tests.formats.save import SAVED, answers

# These say how things stand now, or who is asking, and are not stored.
OF_THE_MOMENT = {"holders", "starts_at", "instead", "mine", "advice"}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_saved_state_opens_whole(make_box, version):
    box = make_box()
    shutil.copytree(SAVED / str(version), box.home.folder, dirs_exist_ok=True)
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
    (person,) = json.loads(box.gpuq("report", "--since", "3650d", "--json").stdout)["people"]
    assert (person["succeeded"], person["failed"]) == (3, 3)
    assert box.submit("--gpus", "0", "true") == ended_unseen + 1
