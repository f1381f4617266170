"""Jobs that start containers, on a real Docker engine. scripts/test-containers runs these."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.box import alive, simjob, until
from tests.containers.engine import ALLOWED, IMAGE, NOT_ALLOWED, Docker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# Says each SIGTERM, and ends a second after the first.
SAVER = "trap 'echo got TERM; n=1' TERM; echo ready; until [ $n ]; do sleep 0.1; done; sleep 1; echo saved"
STUBBORN = "trap '' TERM; exec "


@pytest.fixture(scope="module")
def started():
    if "CONTAINER_TOOLS" not in os.environ:
        pytest.skip("scripts/test-containers runs these")
    engine = Docker(os.environ["CONTAINER_TOOLS"])
    try:
        yield engine.start()
    finally:
        engine.close()


@pytest.fixture
def engine(started):
    yield started
    started.clear()


@pytest.fixture
def docker_box(make_box, engine):
    def make(start=True, **options):
        box = make_box(**options)
        box.environment |= engine.settings | {"PATH": f"{engine.bin}:{box.environment['PATH']}"}
        (box.simgpu / "host-proc").mkdir()
        return box.start() if start else box

    return make


def mounts(box):
    return [f"{box.simgpu}:{box.simgpu}", f"/proc:{box.simgpu}/host-proc:ro"]


def run(box, *options):
    """`docker run` up to its image, with the simulated driver mounted as NVIDIA's toolkit would mount the real one."""
    volumes = [word for mount in mounts(box) for word in ("-v", mount)]
    variables = ["-e", f"PATH=/bin:{box.simgpu}/bin", "-e", f"LD_LIBRARY_PATH={box.simgpu}/lib"]
    return ["docker", "run", "--network", "none", *volumes, *variables, *options, IMAGE]


def script(box, *lines):
    path = box.work / f"job-{len(list(box.work.iterdir()))}.sh"
    path.write_text("\n".join(line if isinstance(line, str) else shlex.join(line) for line in lines) + "\n")
    return ["bash", path]


def outsiders(box):
    return [(each.user, each.what) for gpu in box.status().gpus for each in gpu.outsiders]


def test_a_pasted_command_gets_the_jobs_gpu_and_is_measured_and_stopped(docker_box, engine):
    box = docker_box(jobs={"grace": "5m"})
    pasted = run(box, "-it", "--rm", "--gpus", "all", "--restart=no", "-e", "CUDA_VISIBLE_DEVICES")
    inside = f"env; exec {shlex.join(simjob(3000, util=60))}"
    job = box.submit("--mem", "4G", "--gpu-ids", "2", *pasted, "sh", "-c", inside, env={"SECRET": "x"})
    box.when(job, lambda view: view.mem_mib == 3000 and view.util, "to be measured")
    uuid, log = box.status().gpus[2].uuid, box.log(job).splitlines()
    assert {f"NVIDIA_VISIBLE_DEVICES={uuid}", "CUDA_VISIBLE_DEVICES=0", f"GPUQ_JOB_ID={job}"} <= set(log)
    assert "PYTHONPATH=/.gpuq/hook:/of/the/image" in log and "SECRET=x" not in log
    assert box.ledger()[0]["gpus"] == [2] and not outsiders(box)

    # simjob is pid 1, which a SIGTERM does not end, and yet the grace is not waited out.
    following = box.submit("--gpu-ids", "2", *simjob(10000, seconds=0.1))
    box.gpuq("cancel", job)
    assert box.ended(job).state == "cancelled" and not alive(box.ledger()[0]["pid"])
    assert box.ended(following).state == "succeeded"
    assert "tensors peaked" in box.log(job) and "no cap" not in box.log(job)


def test_each_container_of_a_script_gets_its_own_gpu_whatever_its_path(docker_box):
    box = docker_box()
    lines = [shlex.join([*run(box, "--rm", f"--gpus=device={n}"), *simjob(1000, 0.3, tag=n)]) + " &" for n in (0, 1)]
    by_variable = [*run(box, "--rm", "-e", "NVIDIA_VISIBLE_DEVICES=all"), *simjob(1000, 0.1, tag="all")]
    failing = [*run(box, "--rm"), "sh", "-c", "exit 7"]
    job = box.submit("--gpus=2", "--gpu-ids=2,3", *script(box, "PATH=/nowhere", *lines, "wait", by_variable, failing))
    assert box.ended(job).exit_code == 7, box.log(job)
    assert {line["tag"]: line["gpus"] for line in box.ledger()} == {"0": [2], "1": [3], "all": [2, 3]}


def test_a_time_limit_gives_one_sigterm_and_the_grace_even_under_a_shell(docker_box):
    box = docker_box()
    job = box.submit(*run(box, "--rm", "--gpus", "all"), "sh", "-c", f"sh -c {shlex.quote(SAVER)}; echo after")
    box.printed(job, "ready")
    box.gpuq("edit", job, "--time", "1s")
    assert box.ended(job).reason == "timeout"
    assert box.log(job).count("got TERM") == 1 and "saved" in box.log(job)


def test_a_requeue_sends_the_jobs_own_signal_to_its_handler_inside(docker_box):
    box = docker_box()
    saver = SAVER.replace("TERM", "USR1")
    job = box.submit("--signal=USR1", *run(box, "--rm", "--gpus=all"), "sh", "-c", f"sh -c {shlex.quote(saver)}; true")
    box.printed(job, "ready")
    box.when(job, lambda view: view.peak_ram_mib, "to be sampled")
    box.gpuq("requeue", job)
    until(lambda: box.log(job).count("ready") == 2, "the second attempt")
    assert box.log(job).count("got USR1") == 1 and "saved" in box.log(job)


def test_a_detached_container_lasts_as_its_job_and_gives_its_exit_code(docker_box, engine):
    box = docker_box()
    whole = box.submit(*run(box, "-d", "--gpus", "all"), "sh", "-c", "sleep 4; echo out; exit 3")
    in_script = box.submit(*script(box, [*run(box, "-d", "--name=late", "--gpus=all"), "sh", "-c", "sleep 8; exit 4"]))
    assert box.ended(whole).exit_code == 3 and "out" in box.log(whole)
    assert box.ended(in_script).exit_code == 4 and "waiting for container late" in box.log(in_script)


def test_a_container_is_stopped_without_its_client_worker_or_first_daemon(docker_box, engine):
    box = docker_box(jobs={"grace": "1s"})
    stubborn = "sh", "-c", STUBBORN + shlex.join(simjob(2000))
    killed = box.submit("--mem=3G", *run(box, "--rm", "--gpus=all"), *stubborn)
    detached = [*run(box, "-d", "--name=kept", "--restart=always", "--gpus=all"), *stubborn]
    orphan = box.submit("--mem=3G", *script(box, detached, "sleep 600"))
    box.on_gpu(killed), box.on_gpu(orphan)

    for process in box.worker_of(killed).children(recursive=True):  # the client, and the watcher too
        process.kill()
    assert box.ended(killed).state == "failed"
    assert sum(alive(line["pid"]) for line in box.ledger()) == 1

    box.worker_of(orphan).kill()
    box.kill("daemon")
    box.start()
    assert box.on_gpu(orphan).state == "running" and not outsiders(box)
    box.gpuq("cancel", orphan)
    assert box.ended(orphan).state == "cancelled" and not any(alive(line["pid"]) for line in box.ledger())
    until(lambda: not engine.running(), "the engine to notice")


def test_a_cancel_while_the_container_starts_leaves_nothing(docker_box, engine):
    box = docker_box()
    # The engine runs the toolkit's hook in the middle of a start.
    with engine.slow_start() as starting:
        job = box.submit(*run(box, "--gpus=all"), *simjob(1000))
        until(starting.exists, "the start")
        box.gpuq("cancel", job)
    box.ended(job)
    assert not any(alive(line["pid"]) for line in box.ledger())
    until(lambda: not engine.running(), "the engine to notice")


def test_create_start_and_exec_belong_to_the_job(docker_box, engine):
    box = docker_box()
    create = ["docker", "create", *run(box, "--name=made", "--gpus=all")[2:], "sleep", "600"]
    job = box.submit(
        "--mem=3G", *script(box, create, "docker start made", ["docker", "exec", "-it", "made", *simjob(2000)])
    )
    box.when(job, lambda view: view.mem_mib == 2000, "to be measured")
    assert not outsiders(box)
    box.gpuq("cancel", job)
    box.ended(job)
    assert not alive(box.ledger()[0]["pid"])
    engine.docker("cp", "made:/bin/busybox", str(box.work))


def test_ram_holds(docker_box):
    box = docker_box()
    job = box.submit("--ram=200M", *run(box, "--rm", "--gpus=all"), "tail", "/dev/zero")
    assert box.ended(job).reason == "out-of-ram", box.log(job)


def test_python_under_any_uid_is_capped_and_reports(docker_box):
    box = docker_box()
    code = (
        "import os; from _gpuq_hook.host_pid import host_pid; "
        "open(os.environ['GPUQ_JOB_PEAKS'] + '/written', 'w'); "
        f"print('same pid', host_pid() == int(os.readlink('{box.simgpu}/host-proc/self')) != os.getpid()); "
        "os.environ['CUDA_VISIBLE_DEVICES'] = '3'; print('guarded', os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    python = os.path.realpath(sys.executable)
    options = "--rm", "--gpus=all", "--user=4321", "-v", f"{sys.base_prefix}:{sys.base_prefix}:ro"
    job = box.submit("--mem=3G", "--gpu-ids=1", *run(box, *options), python, "-c", code)
    assert box.ended(job).state == "succeeded", box.log(job)
    assert "same pid True" in box.log(job) and "guarded 0" in box.log(job)


def test_a_copy_of_a_jobs_container_is_an_outsider_with_its_name(docker_box, engine):
    box = docker_box(lab=True)
    job = box.submit("--mem=3G", *run(box, "--name=first", "--gpus=all"), *simjob(1000), user=ALLOWED)
    box.on_gpu(job)
    labels = json.loads(engine.docker("inspect", "first"))[0]["Config"]["Labels"]
    copied = [f"--label={name}={value}" for name, value in labels.items()]
    engine.docker("run", "-d", "--name=copy", "--network=none", "--gpus=all", "--volumes-from=first", *copied,
                   IMAGE, f"{box.simgpu}/bin/simjob", *simjob(500, use=1)[1:])  # fmt: skip
    until(lambda: outsiders(box) == [(None, "container copy")], "the outsider")
    assert "container copy" in box.gpuq("status").stdout and box.show(job).mem_mib == 1000

    without_rights = box.submit("--gpus=0", *run(box), "true", user=NOT_ALLOWED)
    assert box.ended(without_rights).state == "failed" and "permission denied" in box.log(without_rights)
    into_copy = box.submit("--gpus=0", *script(box, "docker exec copy echo inside", "sleep 600"), user=ALLOWED)
    assert "started outside this job" in box.printed(into_copy, "inside")
    box.gpuq("cancel", job, into_copy)
    box.ended(job), box.ended(into_copy)
    until(lambda: engine.running() == ["copy"], "only the copy to be left")


def test_a_personal_daemon_stops_roots_processes_through_the_engine(docker_box, engine):
    box = docker_box(start=False)
    os.chown(box.home.folder, 1, 1)
    box.gpuq("daemon", "start", user=ALLOWED)
    saver = box.submit(*run(box, "--gpus=all"), "sh", "-c", f"sh -c {shlex.quote(SAVER)}; echo after", user=ALLOWED)
    stubborn = "sh", "-c", STUBBORN + shlex.join(simjob(2000))
    holder = box.submit("--grace=1s", *run(box, "--gpus=all"), *stubborn, user=ALLOWED)

    def shown(job):
        return json.loads(box.gpuq("show", job, "--json", user=ALLOWED).stdout)

    log = Path(shown(saver)["log"])
    until(lambda: shown(holder)["mem_mib"] == 2000 and "ready" in log.read_text(), "both to run")
    box.gpuq("cancel", saver, holder, user=ALLOWED)
    box.gpuq("wait", saver, holder, user=ALLOWED, code=None)
    assert log.read_text().count("got TERM") == 1 and "saved" in log.read_text()
    assert not alive(box.ledger()[0]["pid"])


def test_gpuq_run_keeps_its_place_for_a_container_that_it_left(docker_box, engine):
    box = docker_box()
    box.gpuq("run", "--mem=3G", *run(box, "-d", "--gpus=all"), *simjob(2000))
    box.kill("daemon")
    box.start()
    assert box.on_gpu(1).state == "running"
    peaks = json.loads(next(box.home.attempts.glob("*.launch")).read_text())["peaks_folder"]
    box.gpuq("cancel", 1)
    box.ended(1)
    assert not alive(box.ledger()[0]["pid"])
    until(lambda: not os.path.exists(peaks), "the watcher to clean up")


def test_compose_run_gets_the_jobs_gpu_and_leaves_other_services_alone(docker_box, engine):
    if not (engine.tools / "cli-plugins/docker-compose").exists():
        pytest.skip("compose comes from conda-forge")
    box = docker_box()
    plain = {"image": IMAGE, "network_mode": "none"}
    request = {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
    train = plain | {
        "command": ["sh", "-c", f"echo $$PRICE $$PYTHONPATH; exec {box.simgpu}/bin/{shlex.join(simjob(2000))}"],
        "environment": {"PRICE": "$$5-${FROM_SHELL}", "PYTHONPATH": "/src"},
        "volumes": mounts(box),
        "depends_on": ["database"],
        "deploy": {"resources": {"reservations": {"devices": [request]}}},
    }
    services = {"train": train, "database": plain | {"command": ["sleep", "600"]}}
    (box.work / "compose.yaml").write_text(json.dumps({"services": services}))
    assert box.popen("docker", "compose", "up", "-d", "database").wait() == 0
    database = engine.docker("ps", "--quiet")

    command = "docker", "compose", "run", "--rm", "train"
    job = box.submit("--mem=3G", "--ram=1G", "--gpu-ids=3", *command, env={"FROM_SHELL": "x"})
    assert box.when(job, lambda view: view.mem_mib == 2000 or view.ended_at, "to run").mem_mib, box.log(job)
    assert box.ledger()[0]["gpus"] == [3] and "$5-x /.gpuq/hook:/src" in box.log(job)
    box.gpuq("cancel", job)
    box.ended(job)
    until(lambda: engine.docker("ps", "--quiet") == database, "only the database to be left")


def test_doctor_tries_a_container(docker_box):
    findings = json.loads(docker_box().gpuq("doctor", "--gpu", "--json", code=None).stdout)["findings"]
    assert [finding["level"] for finding in findings if finding["check"] == "container"] == ["ok"], findings


TRAINING = """
import time, torch
try:
    torch.empty(5 * 2**30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("capped")
model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model(torch.empty(200_000, 1024, device="cuda")).sum().backward()
    time.sleep(0.2)
    optimizer.step()
    print("step")
"""


def test_pytorch_inside_is_capped_measured_and_paused(docker_box):
    if not {"SIMCUDA", "FRAMEWORKS_PYTHON"} <= os.environ.keys():
        pytest.skip("needs the SIMCUDA and FRAMEWORKS_PYTHON that scripts/test-simcuda makes")
    box, python, simcuda = docker_box(), Path(os.environ["FRAMEWORKS_PYTHON"]), Path(os.environ["SIMCUDA"])
    folders = {python.parent.parent, python.resolve().parent.parent, simcuda.parent}
    folders |= {*Path("/usr/lib").glob("*-linux-gnu"), *Path("/lib").glob("*-linux-gnu")}
    options = [f"--volume={folder}:{folder}:ro" for folder in folders]
    options += ["--rm", "--gpus=all", "--user=4321", "--tmpfs=/tmp/home", "-eHOME=/tmp/home", "-eUSER=student"]
    options += ["-eTMPDIR=/tmp/home", f"-eLD_PRELOAD={simcuda}"]
    options += [f"-ePYTHONPATH={folder}" for folder in python.parent.parent.glob("lib/*/site-packages")]
    job = box.submit("--mem=4G", "--gpu-ids=2", *run(box, *options), python.resolve(), "-c", TRAINING)
    until(lambda: "step" in box.log(job) or box.show(job).ended_at, "the first step", timeout_s=200)
    assert "capped" in box.log(job) and not box.show(job).ended_at, box.log(job)
    box.when(job, lambda view: (view.mem_mib or 0) > 2000, "to be measured")
    until(lambda: box.gpuq("pause", job, code=None).returncode == 0, "it to be ready to pause")
    box.when(job, lambda view: view.paused and view.mem_mib < 1000, "to hand back its cache")
    steps = box.log(job).count("step")
    box.gpuq("release", job)
    until(lambda: box.log(job).count("step") > steps + 1, "it to go on")
    box.gpuq("cancel", job)
    box.ended(job)
    assert "PyTorch tensors peaked" in box.log(job) and "no cap" not in box.log(job), box.log(job)
