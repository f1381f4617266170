"""`gpuq run`, in pipes and on a real terminal."""

import os
import select
import signal
import sys

import pytest

from tests.box import DEADLINE_S, GATE, GPUQ, alive, peak_of, simjob, until


class Terminal:
    def __init__(self, box):
        self._ours, theirs = os.openpty()
        shell = ["setsid", "--ctty", "bash", "--norc", "-i"]
        box.popen(*shell, stdin=theirs, stdout=theirs, stderr=theirs, env={"PS1": "prompt> ", "TERM": "dumb"})
        os.close(theirs)
        self._unread = ""
        self.expect("prompt> ")

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        def seen():
            while select.select([self._ours], [], [], 0)[0]:
                self._unread += os.read(self._ours, 4096).decode()
            return text in self._unread

        until(seen, f"{text!r} on the terminal")
        before, _, self._unread = self._unread.partition(text)
        return before

    def close(self):
        os.close(self._ours)


@pytest.fixture
def terminal(box):
    opened = Terminal(box)
    yield opened
    opened.close()


def test_pipes_and_the_exit_code_are_the_commands_own(box):
    done = box.gpuq(
        "run", "--mem", "4G", "sh", "-c", "tr a-z A-Z; echo $CUDA_VISIBLE_DEVICES; exit 7", input="hi\n", code=7
    )
    assert (done.stdout, done.stderr) == ("HI\n0\n", "")
    assert (box.show(1).exit_code, box.status().gpus[0].reserved_mib) == (7, 0)
    assert "has no log" in box.refusal("logs", 1) and "start it there again" in box.refusal("rerun", 1)
    box.gpuq("run", "sh", "-c", "kill -SEGV $$", code=-signal.SIGSEGV)


def test_pdb_ctrl_z_and_ctrl_c_work(box, terminal):
    (box.work / "debug.py").write_text("import time\nx = 6 * 7\nbreakpoint()\nprint('wait' + 'ing')\ntime.sleep(600)\n")
    terminal.type(f"{GPUQ} run --mem 4G {sys.executable} debug.py\n")
    terminal.expect("job 1 runs here, on GPU 0")
    terminal.expect("(Pdb) ")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("fg\n")
    terminal.expect("debug.py")
    terminal.type("p x\n")
    terminal.expect("42")
    terminal.type("import os; os._exit(1)\n")
    terminal.expect("job 1 failed (exit 1)")
    terminal.type(f"for n in 1 2; do {GPUQ} run sh -c 'echo wait$((1))ing; exec sleep 600'; done\n")
    terminal.expect("wait1ing")
    terminal.type("\x03")
    terminal.expect("prompt> ")
    assert box.ended(2).exit_code == 130 and "no job 3" in box.refusal("show", 3)


def test_it_waits_its_turn_saying_why_and_leaves_the_queue_however_it_ends(box):
    holder = box.queue(simjob(100), gpus=4)
    assert "cannot start now: needs" in box.refusal("run", "--no-wait", "true", code=1)
    waiting = []
    for _ in range(3):
        waiting.append(box.popen(GPUQ, "run", "echo", "ran"))
        assert "waits: needs" in waiting[-1].stderr.readline()
    waiting[0].send_signal(signal.SIGINT)
    waiting[1].kill()
    assert [box.ended(job).state for job in (2, 3, 4)] == ["cancelled"] * 3
    box.gpuq("cancel", holder)
    assert waiting[2].communicate()[0] == "ran\n"


def test_it_is_sampled_and_survives_a_restart_of_the_daemon(box):
    line = f"simjob --mib 2550 --seconds 600 & {GATE}; kill $!; wait; exit 3"
    client = box.popen(GPUQ, "run", "--mem", "4G", "sh", "-c", line)
    until(box.ledger, "the command to start")
    box.on_gpu(1)
    box.kill("daemon")
    box.start()
    assert box.on_gpu(1).reserved_mib == 4096
    box.kill("daemon")
    (box.work / "go").touch()
    assert client.wait(30) == 3
    assert (box.ended(1).exit_code, box.show(1).peak_mem_mib) == (3, peak_of(3000))


def test_the_card_is_held_until_the_last_process_ends(box):
    box.gpuq("run", "--mem", "4G", "sh", "-c", "setsid simjob --mib 3000 --seconds 600 >/dev/null 2>&1 &")
    killed = box.popen(GPUQ, "run", "--mem", "4G", *simjob(2000))
    until(lambda: len(box.ledger()) == 2, "both to allocate")
    box.on_gpu(2)
    killed.kill()
    killed.wait()
    box.gpuq("daemon", "restart")
    box.ended(box.queue(["true"]))
    assert [box.show(job).state for job in (1, 2)] == ["running"] * 2
    for line in box.ledger():
        os.kill(line["pid"], signal.SIGKILL)
    assert (box.ended(1).state, box.ended(2).reason) == ("succeeded", "lost")


def test_cancel_and_the_time_limit_stop_it_and_say_so(box):
    assert "reached its time limit of 1s" in box.gpuq("run", "--time", "1s", "sleep", "600", code=-15).stderr
    client = box.popen(GPUQ, "run", *simjob(100))
    until(box.ledger, "the command to start")
    box.gpuq("cancel", 2)
    assert "cancelled by" in client.communicate()[1] and not alive(box.ledger()[0]["pid"])


def test_running_out_of_gpu_memory_gets_the_figure_to_try(box):
    said = box.gpuq("run", "--mem", "2G", *simjob(3000), code=1).stderr
    assert "gpuq: job 1: ran out of GPU memory at 2G: ask for --mem " in said
    assert box.show(1).reason == "out-of-memory"


def test_a_job_does_not_start_a_daemon_that_would_end_with_it(box):
    job = box.queue(["sh", "-c", f"{GATE}; {GPUQ} status"])
    box.gpuq("daemon", "stop")
    (box.work / "go").touch()
    until(lambda: not box.processes(), "the job to end")
    box.start().printed(job, "daemon is not running")


def test_run_keeps_its_command_to_its_ram(box):
    hungry = "import time; held = b'x' * (300 << 20); time.sleep(600)"
    done = box.gpuq("run", "--ram", "100M", sys.executable, "-c", hungry, code=-signal.SIGKILL)
    assert "100M of host RAM" in done.stderr and box.ended(1).reason == "out-of-ram"


def test_run_fails_when_its_command_exits_cleanly_at_the_time_limit(box):
    line = f"trap 'exit 0' TERM; {GPUQ} edit $GPUQ_JOB_ID --time 1s & sleep 600 & wait"
    done = box.gpuq("run", "sh", "-c", line, code=1)
    assert "time limit of 1s" in done.stderr


def test_a_command_whose_client_is_killed_before_anyone_looks_is_still_the_jobs(box):
    client = box.popen(GPUQ, "run", "--mem", "2G", "sh", "-c", 'kill -9 $PPID; "$@"; exit', "-", *simjob(1000))
    client.wait(DEADLINE_S)
    view = box.when(1, lambda view: view.mem_mib or view.ended_at, "to be measured")
    assert view.state == "running" and not any(gpu.outsiders for gpu in box.status().gpus)
    box.gpuq("cancel", 1)
    box.ended(1)
    assert not alive(box.ledger()[0]["pid"])
