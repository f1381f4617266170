def drained(box):
    return [gpu.index for gpu in box.status().gpus if gpu.unavailable]


def test_the_machines_drain_and_a_cards_own_are_lifted_separately(box):
    assert "until `gpuq resume 2 3`" in box.gpuq("drain", "2,3", "--reason", "bad fan").stdout
    assert "until `gpuq resume`" in box.gpuq("drain").stdout
    job = box.queue(["true"])
    assert "whole machine is drained" in box.refusal("resume", 0)
    assert "machine stays drained" in box.gpuq("resume", 3).stdout and box.show(job).state == "queued"
    assert "not on GPU 2 (drained: bad fan) until `gpuq resume 2`" in box.gpuq("resume").stdout
    assert box.ended(job).state == "succeeded" and drained(box) == [2]
    assert "including GPU 2 (drained: bad fan)" in box.gpuq("resume").stdout and not drained(box)


def test_someone_who_means_a_held_job_is_sent_to_release(lab):
    assert "`gpuq release 14`" in lab.refusal("resume", 14)
    assert "`gpuq release 2`" in lab.gpuq("resume", 2).stdout
    lab.gpuq("drain", 2)
    assert "`gpuq release 2`" in lab.refusal("resume", 2, user="nobody") and drained(lab) == [2]
