"""A Docker engine of the tests' own, from the packages that scripts/test-containers unpacks."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.box import until

IMAGE = "nvidia/cuda:stand-in"
# Only this account and root may use the engine.
ALLOWED, NOT_ALLOWED = "daemon", "nobody"
# dockerd takes --gpus only if this program is there. It sets NVIDIA_VISIBLE_DEVICES, which simgpu then heeds.
TOOLKIT = "nvidia-container-runtime-hook"
NVIDIA_SMI = '#!/bin/sh\nfor gpu in ${NVIDIA_VISIBLE_DEVICES//,/ }; do echo "GPU 0: Simulated (UUID: $gpu)"; done\n'


def _script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class Docker:
    def __init__(self, tools):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuq-engine-")))
        self.folder.chmod(0o755)
        self.tools, self.bin = Path(tools), self.folder / "bin"
        _script(self.bin / TOOLKIT, "#!/bin/sh\n")
        self.program = self.bin / "docker"
        self.program.symlink_to(self.tools / "usr/bin/docker")
        (self.folder / "client").mkdir()
        plugins = {"cliPluginsExtraDirs": [str(self.tools / "cli-plugins")]}
        (self.folder / "client/config.json").write_text(json.dumps(plugins))
        self.settings = {"DOCKER_HOST": f"unix://{self.folder}/docker.sock", "DOCKER_CONFIG": f"{self.folder}/client"}
        self._environment = self.settings | {
            "PATH": f"{self.bin}:{tools}/usr/bin:{tools}/usr/sbin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, self.tools.glob("**/*-linux-gnu"))),
        }
        self.archive = self._make_image()

    def start(self):
        folder = self.folder
        (folder / "containerd.toml").write_text(
            f'version = 2\nroot = "{folder}/containerd"\nstate = "{folder}/state"\n'
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
            f'[grpc]\naddress = "{folder}/containerd.sock"\n'
        )
        self._serve("containerd", "--config", folder / "containerd.toml")
        until((folder / "containerd.sock").exists, "containerd")
        settings = {
            "hosts": [self.settings["DOCKER_HOST"]],
            "group": ALLOWED,
            "containerd": f"{folder}/containerd.sock",
            **{key: f"{folder}/{key}" for key in ("data-root", "exec-root", "pidfile", "deprecated-key-path")},
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
        }
        (folder / "daemon.json").write_text(json.dumps(settings))
        engine = self._serve("dockerd", "--config-file", folder / "daemon.json")
        until(lambda: engine.poll() is not None or self.docker("version", check=False).count("Version:") > 1, "dockerd")
        assert engine.poll() is None, (folder / "dockerd.log").read_text()
        self.docker("import", "--change=ENV PYTHONPATH=/of/the/image PATH=/bin", self.archive, IMAGE)
        return self

    def docker(self, *words, check=True):
        done = subprocess.run([self.program, *words], env=self._environment, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    @contextmanager
    def slow_start(self):
        """Meanwhile, a container with a GPU hangs in its start. Yields a file that appears when one does."""
        starting = self.folder / "starting"
        _script(self.bin / TOOLKIT, f"#!/bin/sh\n: >{starting}\nwhile [ -e {starting} ]; do sleep 0.5; done\n")
        try:
            yield starting
        finally:
            starting.unlink(missing_ok=True)
            (self.bin / TOOLKIT).unlink()
            _script(self.bin / TOOLKIT, "#!/bin/sh\n")

    def running(self):
        return self.docker("ps", "--format={{.Names}}").split()

    def clear(self):
        if containers := self.docker("ps", "--all", "--quiet").split():
            self.docker("rm", "--force", *containers, check=False)

    def close(self):
        self._stack.close()

    def _serve(self, *argv):
        with open(self.folder / f"{argv[0]}.log", "w") as log:
            server = subprocess.Popen(argv, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._stack.enter_context(server)
        self._stack.callback(server.terminate)
        return server

    def _make_image(self):
        """BusyBox, and the libraries of this Python. simjob and the rest of Python are mounted."""
        root = self.folder / "image"
        _script(root / "bin/nvidia-smi", NVIDIA_SMI)
        shutil.copy(self.tools / "bin/busybox", root / "bin")
        for applet in subprocess.check_output([root / "bin/busybox", "--list"], text=True).split():
            if applet != "busybox":
                (root / "bin" / applet).symlink_to("busybox")
        extensions = Path(os.__file__).with_name("lib-dynload").glob("_ctypes.*")
        listed = subprocess.check_output(["ldd", sys.executable, *extensions], text=True)
        for library in set(re.findall(r"(/\S+) \(0x", listed)):
            if not (copy := root / os.path.normpath(library).lstrip("/")).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, copy)
        return shutil.make_archive(self.folder / "image", "tar", root)
