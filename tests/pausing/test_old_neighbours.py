"""A job that shared the card before a pause is no guest: the pause neither stops it nor waits for it."""

import pytest

from gpuq.scheduler.snapshot import Pause
from tests.scheduler.lab import DAY, MINUTE, G, Lab


@pytest.mark.parametrize("neighbour_looked_short", [False, True])
def test_a_pause_ends_with_its_guest_although_the_neighbour_has_outgrown_its_size(neighbour_looked_short):
    lab = Lab(gpus=1)
    lab.remember("neighbour.py", need_mib=3 * G, seconds=MINUTE if neighbour_looked_short else DAY)
    neighbour = lab.start(command="neighbour.py", auto_mem=True).job
    long = lab.occupy(0, mem_mib=7 * G)
    # Both fit, but not with the margin that goes on top of a grown job's need.
    lab.observe(neighbour, need_mib=3900, used_mib={0: 3900})
    lab.observe(long, resting_mib=G, peak_mib=7 * G)
    lab.wait(5 * DAY)

    guest = lab.submit(time_s=5 * MINUTE, mem_mib=4 * G)
    lab.step()
    assert list(lab.settle()) == [guest]
    lab.step()
    assert not lab.running[neighbour].stopping and not lab.plan.resumes
    lab.end(guest)
    lab.step()
    assert lab.plan.resumes == [long]


def test_a_guest_is_not_handed_over_to_a_neighbour_that_pauses_later():
    lab = Lab(gpus=1)
    first, second = lab.occupy(0, mem_mib=5 * G), lab.occupy(0, mem_mib=5 * G)
    lab.observe(first, resting_mib=G)
    lab.submit(time_s=50 * MINUTE, mem_mib=3 * G)
    lab.step()
    assert lab.settle()
    lab.wait(MINUTE)
    # Both it and the guest would fit in what the second gives back.
    lab.observe(second, pause=Pause(for_job=None, held_mib={0: G}, began_at=lab.now))
    lab.step()
    assert not lab.plan.resumes
