"""What people see of a job that is paused or in the way."""

from gpuq.host.reading import Reading
from gpuq.host.without_daemon import gpu_views
from gpuq.scheduler.explain import blocking_notices
from gpuq.scheduler.snapshot import Pause
from gpuq.ui.memory_map import Kind, memory_map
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
    (notice,) = blocking_notices(lab.snapshot(), lab.now, "bob")
    assert f"keeps your job {large} waiting" in notice
