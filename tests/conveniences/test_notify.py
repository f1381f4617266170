"""--notify, against a server on this machine."""

import json
import pwd
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.box import simjob, until


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.messages.append(message)
        self.server.may_answer.wait()
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.messages, server.may_answer, server.status = [], threading.Event(), 200
        server.address = f"json://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def queue(box, server, argv, occasions, **fields):
    request = box.request(argv, **fields)
    environment = box.environment | {"APPRISE_URLS": server.address}
    command = request.command.but(notify=occasions)
    return box.queue(argv, **fields, command=command, environment=environment)


def test_only_the_occasions_asked_for_are_sent(box, server):
    server.may_answer.set()
    box.ended(queue(box, server, ["true"], ("fail", "idle"), gpus=0))
    failed = queue(box, server, ["false"], ("fail",), gpus=0, retries=1)
    idle = queue(box, server, simjob(1000, util=0), ("idle",))
    until(lambda: len(server.messages) >= 2, "two messages")
    box.gpuq("cancel", idle)
    box.ended(idle)
    titles = sorted(message["title"].rpartition(" on ")[0] for message in server.messages)
    assert titles == [f"gpuq job {failed} (false) failed", f"gpuq job {idle} (simjob) is idle"]


def test_a_lost_job_is_told_of_once_by_the_daemon(make_box, server):
    server.may_answer.set()
    box = make_box([11264]).start()
    jobs = [queue(box, server, ["sh", "-c", "echo up; sleep 600"], ("fail",), gpus=0) for _ in range(2)]

    def kill(job):
        worker = box.worker_of(job)
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    for job in jobs:
        box.printed(job, "up")
    kill(jobs[0])
    until(lambda: server.messages, "the first message")
    box.kill("daemon")
    kill(jobs[1])
    box.start()
    until(lambda: len(server.messages) > 1, "the second message")
    for job, message in zip(jobs, server.messages, strict=True):
        assert f"job {job} failed (lost)" in message["message"] and "its worker was killed" in message["message"]


def test_it_is_sent_as_the_user_from_their_file_and_holds_nothing_up(make_box, server):
    if psutil.Process().uids().effective:
        pytest.skip("running jobs as other users takes root")
    lab = make_box([11264], lab=True).start()
    assert "nowhere to send to" in lab.refusal("submit", "--notify", "true", user="nobody")
    (lab.work / ".config").mkdir()
    (lab.work / ".config/apprise.conf").write_text(f"{server.address}?rto=60\n")
    job = lab.submit("--notify", "true", user="nobody")
    (message,) = until(lambda: server.messages, "the message")
    assert f"job {job} succeeded after" in message["message"]
    senders = [process for process in lab.processes() if "gpuq.execution.notifier" in process.cmdline()]
    assert [set(sender.uids()) for sender in senders] == [{pwd.getpwnam("nobody").pw_uid}]
    # Enough to reach every worker, while the server still keeps the sender waiting.
    assert {lab.ended(lab.queue(["true"])).state for _ in range(4)} == {"succeeded"} and senders[0].is_running()
    server.status = 500
    server.may_answer.set()
    lab.printed(job, "the notification could not be sent")
