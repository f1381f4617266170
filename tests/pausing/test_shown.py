"""What people see of a job that is paused or in the way."""

from gpuq.host.reading import Reading
from gpuq.host.without_daemon import gpu_views
from gpuq.scheduler.explain import blocking_notices
from gpuq.scheduler.plan import finished_round
from gpuq.scheduler.snapshot import Pause
from gpuq.ui.memory_map import Kind, memory_map
from tests.box import simjob, until
from tests.pausing.jobs import goes_on, rests, training
from tests.scheduler.lab import HOUR, G, Lab


def test_the_room_of_a_paused_job_is_drawn_as_reserved_and_not_as_free():
    lab = Lab(gpus=1)
    job = lab.occupy(0, mem_mib=9 * G)
    lab.observe(job, used_mib={0: G}, pause=Pause(for_job=None, held_mib={0: G}))
    (gpu,) = gpu_views(lab.snapshot(), Reading())
    assert sum(part.mib for part in memory_map(gpu) if part.kind is Kind.RESERVED) == 9 * G


def test_someone_who_blocks_their_own_job_is_told_so():
    lab = Lab(gpus=2)
    lab.occupy(0, mem_mib=G)
    lab.wait(HOUR)
    large = lab.submit("bob", gpus=2)
    (notice,) = blocking_notices(finished_round(lab.snapshot(), lab.now), "bob")
    assert f"keeps your job {large} waiting" in notice


def test_a_job_whose_room_an_outsider_took_is_not_said_to_wait_for_a_guest_that_has_ended(make_box):
    box = make_box([11264]).start()
    long = box.submit(*training("long"))
    box.when(long, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    guest = box.submit("--time", "5m", "--mem", "2G", *simjob(1500))
    assert rests(box, long).message == f"paused for job {guest}"
    outsider = box.outsider(0, simjob(5000))
    until(lambda: box.status().gpus[0].outside_mib >= 5000, "the outsider to be seen")
    box.gpuq("cancel", guest)
    box.ended(guest)
    assert box.show(long).message == "paused until its room is free"
    outsider.kill()
    goes_on(box, "long")
