"""The views, as a person reaches them: `gpuq web` over HTTP, and `gpuq top` on a terminal."""

import fcntl
import html
import http.client
import os
import re
import select
import struct
import termios
import time

import pyte
from prometheus_client.parser import text_string_to_metric_families

from tests.box import GPUQ, until


class Dashboard:
    def __init__(self, box, *arguments, **options):
        self.process = box.popen(GPUQ, "web", "--port", 0, *arguments, **options)
        self.greeting = self.process.stdout.readline()
        assert self.greeting, self.process.stderr.read()
        self.port = int(re.search(r":(\d+)/", self.greeting)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def get(self, path, method="GET", **headers):
        """The status and the body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()
        finally:
            connection.close()

    def words(self, path):
        status, page = self.get(path)
        assert status == 200, page
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())

    def metrics(self):
        """By name and label values."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


class Terminal:
    def __init__(self, box, *argv, columns=80, lines=24, **options):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        environment = {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(lines)}
        self.started_at = time.monotonic()
        self.process = box.popen(*argv, stdin=slave, stdout=slave, stderr=slave, env=environment, **options)
        os.close(slave)
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self.written = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._master)

    def fileno(self):
        return self._master

    def discard(self):
        """Takes waiting output without the cost of interpreting it."""
        os.read(self._master, 65536)

    def drain(self, timeout_s=0):
        while select.select([self._master], [], [], timeout_s)[0]:
            try:
                data = os.read(self._master, 65536)
            except OSError:  # the program has ended
                return
            self.written += data
            self._stream.feed(data)
            timeout_s = 0

    @property
    def text(self):
        self.drain()
        return "\n".join(self.screen.display)

    def shows(self, pattern):
        try:
            return until(lambda: re.search(pattern, self.text), f"{pattern!r} on the screen")
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.text}") from None

    def type(self, keys):
        os.write(self._master, keys.encode())

    def exit_code(self):
        until(lambda: self.drain() or self.process.poll() is not None, "the program to end")
        return self.process.returncode
