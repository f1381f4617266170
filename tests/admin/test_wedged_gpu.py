from tests.box import until


def test_a_gpu_that_needs_a_reset_gets_no_job_and_can_be_reset(make_box):
    box = make_box([24576, 11264])
    box.fault("wedged-0")
    assert box.ended(box.start().queue(["true"], 1024)).gpus == (1,)
    assert [gpu.unavailable for gpu in box.status().gpus] == ["in need of a reset", None]
    until(lambda: box.popen("simreset", 0).wait() == 0, "the daemon to let go of the driver")
    until(lambda: not box.status().gpus[0].unavailable, "the card to come back")
