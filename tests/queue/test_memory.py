"""`--mem` as a promise: the backstop, `--mem auto`, and the receipt."""

import shlex
import signal

from tests.box import alive, later, simjob, until, until_go


def test_a_job_may_stay_over_its_reservation_while_there_is_room_and_is_charged(make_box):
    box = make_box([11264]).start()
    greedy = box.queue(simjob(7000, ignore_cap=True), 2048)
    box.when(greedy, lambda view: view.mem_mib == 7000, "to be past its spike")
    waiting = box.queue(["true"], 8192)
    box.when(greedy, lambda view: view.gpu_hours and view.mean_util, "to be sampled again")
    assert (box.show(greedy).state, box.show(waiting).state) == ("running", "queued")
    assert box.status().gpus[0].reserved_mib == 7000


def test_a_job_that_eats_a_neighbours_room_is_the_one_stopped_and_both_are_told(make_box):
    box = make_box([11264]).start()
    victim, greedy = (
        box.queue(later(simjob(7000, 0.2)), 8192),
        box.queue(simjob(7000, ignore_cap=True, spike_mib=0), 2048),
    )
    stopped = box.ended(greedy)
    assert stopped.reason == "over-reservation" and f"job {victim} needed that room" in stopped.message
    assert f"gpuq rerun {greedy} --mem 8G" in box.log(greedy)
    (box.work / "go").touch()
    assert box.ended(victim).state == "succeeded" and f"job {greedy} held 6.8G of GPU 0" in box.log(victim)


def test_a_job_on_a_card_that_it_was_not_given_yields_to_its_holder(make_box):
    box = make_box([11264, 11264]).start()
    holder = box.queue(later(simjob(9000, 0.2)))
    stray = box.queue(["env", "CUDA_VISIBLE_DEVICES=0", *simjob(5000)], 6000)
    assert "which it was not given" in box.ended(stray).message
    (box.work / "go").touch()
    assert box.ended(holder).state == "succeeded"


def test_a_job_crowded_out_by_an_outsider_says_who_and_goes_first(make_box):
    box = make_box([11264]).start()
    victim = box.queue(later(simjob(7000, 0.2)), 8192)
    other = box.queue(simjob(7000, 0.2), 8192, priority=9)
    outsider = box.outsider(0, simjob(6000))
    (box.work / "go").touch()
    view = box.when(victim, lambda view: view.earlier, "to be queued again")
    assert f"simjob (pid {outsider.pid}, outside the queue) held 5.9G" in view.earlier[0]
    assert outsider.poll() is None
    outsider.kill()
    assert box.ended(victim).state == "succeeded" and box.show(victim).started_at < box.ended(other).started_at


def test_a_declared_job_that_runs_out_fails_with_the_figure_to_try(box):
    job = box.queue(
        ["sh", "-c", "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.50 GiB'; exit 1"], 4096
    )
    view = box.ended(job)
    assert (view.reason, view.attempt) == ("out-of-memory", 1) and f"`gpuq rerun {job} --mem 6G`" in view.message


def test_auto_starts_on_a_whole_card_and_then_packs_at_what_it_learned(make_box):
    box = make_box([11264], scheduling={"default_mem": " Auto"}).start()
    sweep = box.submit("--array", "1-4", *simjob(2000, 2, util=20, tag="{index}"))
    box.gpuq("wait", sweep)
    first, *rest = (box.show(sweep + member) for member in range(1, 5))
    assert first.reserved_mib is None and all(1 < view.reserved_mib / 2000 < 1.5 for view in rest)
    assert max(view.started_at for view in rest) < min(view.ended_at for view in rest)
    box.gpuq("daemon", "stop")
    assert box.show(box.submit(*simjob(2000, 2, util=20, tag=1))).reserved_mib < 1.15 * 2000
    assert box.show(box.submit("--mem", "whole", *simjob(2000))).resources.auto_mem is False


def test_a_running_jobs_room_is_lent_once_a_whole_run_has_shown_how_far_it_grows(make_box):
    box = make_box([11264], jobs={"warm_after": "1s"}).start()
    (box.work / "step").write_text(shlex.join(simjob(2000, 3)))
    box.ended(box.submit("--mem", "auto", "sh", "./step", "first"))
    (box.work / "step").write_text(shlex.join(simjob(2000)))
    job = box.submit("--mem", "auto", "sh", "./step", "second")
    assert box.show(job).reserved_mib > 2500
    box.when(job, lambda view: view.reserved_mib == 2200, "to be cut to its size")
    assert box.ended(box.queue(simjob(8900, 0.1), 8900)).state == "succeeded"


def test_an_auto_job_that_runs_out_is_tried_with_more_and_keeps_its_logs(make_box):
    box = make_box([11264]).start()
    capped = box.work / "capped.sh"
    capped.write_text(
        '#!/bin/sh\necho "attempt $GPUQ_ATTEMPT"\n'
        'if [ "${GPUQ_JOB_CAP_MIB:-99999}" -lt "$1" ]; then echo "CUDA out of memory"; exit 1; fi\n'
        'exec simjob --mib "$1" --seconds 1\n'
    )
    capped.chmod(0o755)
    box.ended(box.submit("--mem", "auto", capped, 1000))
    job = box.submit("--mem", "auto", capped, 10000)
    view = box.ended(job)
    assert (view.state, view.reserved_mib) == ("succeeded", None) and 2 <= view.attempt <= 4
    assert all(f"attempt {number}\n" in box.log(job) for number in range(1, view.attempt + 1))


def test_a_job_that_hangs_on_its_card_is_flagged(make_box):
    box = make_box([11264], jobs={"idle_after": "1s"}).start()
    box.queue(["sh", "-c", "echo CUDA out of memory; exec simjob --mib 500 --util 0 --seconds 600"])
    box.queue(["true"])
    until(lambda: "GPU idle for" in " ".join(box.gpuq("status").stdout.split()), "the flag")


def test_time_in_which_a_job_has_no_process_is_not_its_idle_time(make_box):
    box = make_box([11264] * 2).start()

    def take_a_sample():
        before_mib = box.status().gpus[1].outside_mib
        box.outsider(1, simjob(500))
        until(lambda: box.status().gpus[1].outside_mib > before_mib, "a sample")

    until(lambda: len(box.processes("worker")) == 2, "the spare workers")
    held_up = box.kill("template", signal.SIGSTOP) + box.kill("worker", signal.SIGSTOP)
    job = box.queue(simjob(2000))
    box.when(job, lambda view: view.gpus == (0,), "to be placed")
    take_a_sample()
    take_a_sample()
    assert box.show(job).mean_util is None
    for process in held_up:
        process.send_signal(signal.SIGCONT)
    box.on_gpu(job)
    worker = box.worker_of(job)
    (leader,) = worker.children()
    worker.suspend()
    leader.kill()
    until(lambda: not alive(leader.pid), "the job's process to end")
    take_a_sample()
    at_its_end = box.show(job).mean_util
    take_a_sample()
    worker.resume()
    assert box.ended(job).mean_util == at_its_end > 0


def test_the_receipt_gives_advice_where_it_is_earned(make_box):
    box = make_box([11264] * 6, host={"sample_every": "0.2s"}).start()
    advice = {
        box.queue(until_go(simjob(9000, use=1)), gpus=3): "asked for 3 GPUs and used 1",
        box.queue(until_go(simjob(2000)), 10000): "--mem 3G would have done",
        box.queue(until_go(simjob(7000)), 8192): None,
    }
    for job in advice:
        box.on_gpu(job)
    advice[idle := box.queue(later(["true"]))] = "never touched its GPU"
    box.when(idle, lambda view: view.peak_mem_mib == 0, "to be watched for long enough")
    (box.work / "go").touch()
    for job, wanted in advice.items():
        view = box.ended(job)
        if wanted:
            assert wanted in box.log(job) and wanted in box.gpuq("show", job).stdout
        else:
            assert view.advice is None and f"GPU {view.mean_util:.0f}% busy" in box.log(job)
            assert 15 < view.mean_util < 31  # its start counts as idle


def test_a_build_with_no_kernels_for_the_card_is_explained_and_not_retried(box):
    error = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    view = box.ended(box.queue(["sh", "-c", f"echo '{error}'; exit 1"], retries=3))
    assert (view.reason, view.attempt) == ("unsupported-gpu", 1) and "install a build" in view.message
