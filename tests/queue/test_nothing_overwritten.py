from gpuq.models.states import Reason
from tests.box import GATE, simjob, until


def test_a_file_that_output_names_is_moved_aside_though_no_job_ended_it(box):
    out = box.work / "results.csv"
    out.write_text("precious\n")
    job = box.ended(box.submit("--output", out, "echo", "new")).id
    assert out.read_text().startswith("new\n")
    assert (box.work / f"results.csv.before-{job}").read_text() == "precious\n"


def test_a_script_with_no_requeue_is_not_restarted_when_it_is_crowded_out(make_box):
    box = make_box([11264]).start()
    body = f"touch started; {GATE}; {' '.join(simjob(6000))}"
    (box.work / "job.sh").write_text(f"#!/bin/sh\n#SBATCH --gpus 1 --no-requeue\n{body}\n")
    job = box.submit("job.sh")
    until((box.work / "started").exists, "the script to start")
    box.outsider(0, simjob(8000))
    (box.work / "go").touch()
    ended = box.ended(job)
    assert (ended.reason, ended.attempt) == (Reason.CROWDED_OUT, 1)
