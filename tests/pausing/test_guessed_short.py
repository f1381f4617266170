"""A job that is wrongly taken to be short is stopped and starts again, so only runs that finished are evidence."""

import pytest

from tests.scheduler.lab import MINUTE, G, Lab


@pytest.mark.parametrize("succeeded", [True, False])
@pytest.mark.parametrize("earlier", [["train.py"], [f"train.py --seed {seed}" for seed in range(5)]])
def test_runs_that_were_cancelled_or_timed_out_do_not_make_a_job_short(earlier, succeeded):
    lab = Lab(gpus=1)
    lab.observe(lab.occupy(0), resting_mib=G)
    for command in earlier:
        lab.remember(command, seconds=10 * MINUTE, succeeded=succeeded)
    lab.submit(command="train.py")
    lab.step()
    assert bool(lab.plan.pauses) is succeeded
