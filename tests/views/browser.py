"""Chromium, driven through its DevTools pipe."""

import base64
import json
import os
import shutil
import subprocess
import tempfile

from tests.box import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


class Browser:
    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        options = [*QUIET.split(), "--remote-debugging-pipe", f"--user-data-dir={self._profile.name}"]
        options += ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *options]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._last_id, self._session = b"", 0, {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.terminate()
        self._profile.cleanup()

    def call(self, method, **parameters):
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": parameters} | self._session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._read()).get("id") != self._last_id:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _read(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1280, height=800, scheme="light", scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Page.navigate", url=url)
        until(lambda: self.value(f"location.href == {json.dumps(url)} && document.readyState == 'complete'"), url)

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def boxes(self, selector):
        """Where the matching elements are in the window."""
        return self.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.getBoundingClientRect().toJSON())"
        )

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent.trim())")

    def mouse(self, action, selector, place=0):
        """Presses or releases the button over the middle of that element."""
        self.value(f"document.querySelectorAll({json.dumps(selector)})[{place}].scrollIntoView({{block: 'center'}})")
        box = self.boxes(selector)[place]
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type=action, button="left", clickCount=1, **middle)

    def follow(self, selector, place=0):
        """Clicks as a person would, and returns the path and query of the page that opens."""
        self.value("window.left = true")
        for action in ("mousePressed", "mouseReleased"):
            self.mouse(action, selector, place)
        return self.arrival()

    def arrival(self):
        until(lambda: self.value("!window.left && document.readyState == 'complete'"), "the next page")
        return self.value("location.pathname + location.search")

    def happened(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def screenshot(self, tallest=10_000):
        """A PNG of the page's body."""
        clip = self.value("({x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.offsetHeight})")
        clip["height"] = min(clip["height"], tallest)
        return base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])
