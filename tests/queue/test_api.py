"""The Python API. Each test is a script, since the simulated driver is chosen when a process starts."""

import sys
import textwrap

from tests.box import simjob, until

PRELUDE = "import os, subprocess, sys, gpuq, pytest\n"


def start(box, script):
    return box.popen(sys.executable, "-uc", PRELUDE + textwrap.dedent(script), stdin=-1)


def run(box, script):
    child = start(box, script)
    said, errors = child.communicate(timeout=90)
    assert child.returncode == 0, errors
    return said


def test_importing_gpuq_loads_nothing_else(make_box):
    script = "import sys; before = {*sys.modules}; import gpuq; print(*sorted({*sys.modules} - before))"
    loaded = make_box().popen(sys.executable, "-c", script).communicate()[0].split()
    assert "gpuq" in loaded and {name.partition(".")[0] for name in loaded} <= {"gpuq", "importlib", "warnings"}


def test_looking_needs_no_daemon(make_box):
    box = make_box([11264, 11264])
    box.outsider(0, simjob(7000))
    said = run(
        box,
        """
        print([(gpu.index, gpu.used_mib, gpu.free_mib, gpu.total_mib) for gpu in gpuq.gpu_memory()])
        assert gpuq.freest_gpu().index == 1 and gpuq.freest_gpu("11G") is None
        assert gpuq.require(mem="8G") == (1,)
        with pytest.raises(gpuq.NoRoom, match="holds 6.8G of GPU 0"):
            gpuq.require(mem="8G", gpus=2)
        """,
    )
    assert said == "[(0, 7000, 4172, 11264), (1, 0, 11172, 11264)]\n" and not box.processes("daemon")
    box.fault("no-driver")
    assert run(box, "print(gpuq.gpu_memory(), gpuq.freest_gpu())") == "[] None\n"


def test_jobs_and_sweeps(make_box):
    said = run(
        make_box(),
        """
        line = "simjob --mib $0 --spike-mib 0 --seconds 600 & until [ -e go ]; do sleep 0.05; done; kill $!"
        job = gpuq.submit(["sh", "-c", line, 2550], mem="4G")
        after = gpuq.sweep(["sh", "-c", "echo $X {n}"], {"n": range(3)}, after=[job], gpus=0, env={"X": "x"})
        while not any(row.job_mib == 3000 for row in job.usage()):
            assert not job.info().ended_at
        open("go", "w").close()
        assert after.wait().counts == {"succeeded": 3}
        assert (job.wait().exit_code, max(row.job_mib or 0 for row in job.usage())) == (0, 3000)
        print([member.logs().splitlines()[0] for member in after.jobs()])
        endless = gpuq.submit(["sleep", "600"])
        with pytest.raises(TimeoutError):
            endless.wait(timeout=0.2)
        gpuq.Job(endless.id).cancel()
        assert endless.wait().state == "cancelled"
        """,
    )
    assert said == "['x 0', 'x 1', 'x 2']\n"


def test_one_value_stands_for_a_list_and_a_number_for_its_text(box):
    said = run(
        box,
        """
        runs = gpuq.sweep(["sh", "-c", "echo $A {lr}"], {"lr": 0.1}, gpu_ids=1, env={"A": 1}, after=None)
        (job,) = runs.jobs()
        print(job.wait().gpus, job.logs().splitlines()[0], gpuq.require(gpu_ids=2), gpuq.__version__)
        """,
    )
    assert said == f"(1,) 1 0.1 (2,) {box.gpuq('--version').stdout.split()[1]}\n"


def test_cwd_is_as_a_submit_from_that_folder(box):
    folder = box.work / "project"
    (folder / "inner").mkdir(parents=True)
    (folder / "plain.sh").write_text("#!/bin/sh\npwd\n")
    (folder / "plain.sh").chmod(0o755)
    (folder / "job.sbatch").write_text("#!/bin/sh\n#SBATCH -G1 -D inner -o out\necho $SLURM_SUBMIT_DIR\n")
    run(
        box,
        """
        import warnings
        warnings.simplefilter("error")
        gpuq.submit(["./plain.sh"], cwd="project", output="out", snapshot=True).wait()
        gpuq.submit(["job.sbatch"], cwd="project").wait()
        with pytest.warns(match="no plain.sh"):
            gpuq.submit(["sh", "plain.sh"])
        """,
    )
    assert {(folder / name).read_text().splitlines()[0] for name in ("out", "inner/out")} == {str(folder)}


def test_bad_arguments_raise_with_the_way_out_and_queue_nothing(box):
    run(
        box,
        """
        for command, options, way_out in [
            ("python train.py", {}, "list of words"),
            (["true"], {"mem": 8}, "write 8G"),
            (["true"], {"gpus": -1}, "gpus is not valid"),
            (["true"], {"retries": "many"}, "retries is not valid"),
            (["true", "a\\0"], {}, "NUL"),
            (["no-such-program"], {}, "no program"),
            (["true"], {"sweep": {"lr": 0.1}}, "call gpuq.sweep"),
            (["true"], {"env": {"A": None}}, "a string, a number or a path"),
            (["true"], {"env": {"A=": 1}}, "no = in it"),
            (["true"], {"env": ["A=1"]}, "must be a dict"),
            (["true"], {"cwd": "absent"}, "not a folder"),
            (["true"], {"after": "12"}, "no job 12"),
        ]:
            with pytest.raises(gpuq.Refused, match=way_out):
                gpuq.submit(command, **options)
        with pytest.raises(TypeError, match="memory"):
            gpuq.submit(["true"], memory="8G")
        with pytest.raises(gpuq.Refused, match="lists of values"):
            gpuq.sweep(["echo", "{x}"], {"x": "abc"})
        """,
    )
    assert not box.status().jobs


def test_a_reservation_sets_the_environment_and_what_is_left_after_it_stays_counted(make_box):
    box = make_box([11264]).start()
    script = start(
        box,
        """
        with gpuq.reserve(mem="8G") as held:
            print(held, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["GPUQ_JOB_CAP_MIB"])
            with pytest.raises(gpuq.Refused, match="already runs as job 1"):
                gpuq.reserve(mem="1G")
            subprocess.Popen(["simjob", "--mib", "6550", "--seconds", "600"])
            input()
        print("CUDA_VISIBLE_DEVICES" in os.environ)
        with pytest.raises(gpuq.NoRoom):
            gpuq.reserve(mem="8G", wait=False)
        input()
        """,
    )
    assert script.stdout.readline() == "<gpuq job 1: GPU 0> 0 7692\n"
    box.when(1, lambda view: view.mem_mib == 7000 < view.peak_mem_mib, "to be past its spike")
    waiting = box.queue(simjob(7000), 8192)
    print(file=script.stdin, flush=True)
    assert script.stdout.readline() == "False\n"
    assert (box.show(1).state, box.show(1).peak_mem_mib) == ("succeeded", 8192)
    until(lambda: box.status().gpus[0].outside_mib == 7000, "the memory to count as outside")
    assert box.show(waiting).state == "queued"


def test_a_reservation_never_kills_its_process_and_ends_with_it(box):
    scripts = []
    for _ in range(2):
        scripts.append(start(box, 'print(gpuq.reserve(mem="1G").id); print(input())'))
        scripts[-1].stdout.readline()
    box.gpuq("cancel", 1)
    assert box.ended(1).state == "cancelled" and scripts[0].communicate("alive\n") == ("alive\n", "")
    scripts[1].kill()
    scripts[1].wait()
    assert box.ended(2) and not any(gpu.reserved_mib for gpu in box.status().gpus)


def test_of_threads_that_reserve_at_once_one_gets_the_gpu_and_the_release_restores_everything(box):
    run(
        box,
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        before, together, reserve = dict(os.environ), threading.Barrier(4), gpuq.reserve
        with pytest.raises(gpuq.Refused):
            reserve(gpus=9)
        with ThreadPoolExecutor(4) as pool:
            tries = [pool.submit(lambda: (together.wait(), reserve())[1]) for _ in range(4)]
            (held,) = [each.result() for each in tries if not isinstance(each.exception(), gpuq.Refused)]
            assert os.environ["CUDA_VISIBLE_DEVICES"] == str(*held.gpus)
            list(pool.map(lambda _: held.release(), range(4)))
        assert dict(os.environ) == before
        reserve().release()
        """,
    )


def test_polling_leaves_no_connections_open(make_box):
    run(
        make_box(limits={"connections": 5}),
        """
        job = gpuq.submit(["sleep", "600"], gpus=0)
        for timeout in [0.01] * 50 + [0, -1, "0.3s"]:
            with pytest.raises(TimeoutError):
                job.wait(timeout=timeout)
        for call in (lambda: job.wait([]), lambda: job.wait("soon"), gpuq.Job(0).wait, lambda: job.logs(-1)):
            with pytest.raises(gpuq.Refused):
                call()
        job.cancel()
        assert job.wait().state == job.wait(timeout=0).state == "cancelled"
        """,
    )


def test_threads_that_submit_at_once_keep_the_umask(box):
    (box.work / "job.sh").write_text("#!/bin/sh\n#SBATCH --gpus=1\numask\n")
    run(
        box,
        """
        from concurrent.futures import ThreadPoolExecutor
        os.umask(0o027)
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(8) as pool:
            jobs = list(pool.map(lambda _: gpuq.submit(["job.sh"]), range(16)))
        assert {job.wait() and job.logs()[:4] for job in jobs} == {"0027"} and os.umask(0) == 0o027
        """,
    )
