"""Several hosts, each a simulated box in a network namespace, wired to one Redis with TLS in another."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import redis

from gpuq.models.views import Status
from gpuq.protocol import Look
from tests.box import GPUQ, Box, alive, until

REDIS_ADDRESS = "10.77.0.1"  # inside the namespaces only
USER, OTHER_USER = "daemon", "bin"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def glance(box):
    """By the heartbeats alone, as the scheduler knows the other hosts."""
    return box.ask(Look(), Status)


def can_make_networks():
    return not os.geteuid() and shutil.which("ip") and not subprocess.run(["unshare", "-nm", "true"]).returncode


class Site:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gpuq-site-"))
        self.folder.chmod(0o755)
        self.work = self.folder / "work"  # as a shared home would be
        self.work.mkdir()
        self.work.chmod(0o1777)
        for shadowed in ("bin", "local"):
            (self.folder / shadowed).mkdir()
        self.hosts = {}
        self._hub, self._redis = self.folder.name, None
        self._password = secrets.token_hex(16)
        (self.folder / "password").touch(0o600)
        (self.folder / "password").write_text(self._password + "\n")
        certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        subject = ["-subj", "/CN=redis", "-addext", f"subjectAltName=IP:{REDIS_ADDRESS}"]
        subprocess.run([*certify.split(), *subject], cwd=self.folder, check=True, capture_output=True)
        ip("netns", "add", self._hub)
        # Left to itself, a bridge changes its address as ports are added, which cuts off the earlier hosts.
        ip("-n", self._hub, "link", "add", "hub", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        ip("-n", self._hub, "address", "add", f"{REDIS_ADDRESS}/24", "dev", "hub")
        self.redis = redis.Redis(unix_socket_path=str(self.folder / "redis.sock"), password=self._password)
        self.start_redis()

    def start_redis(self, *more):
        options = (
            f"--port 0 --tls-port 6380 --bind {REDIS_ADDRESS} --tls-cert-file cert.pem --tls-key-file key.pem "
            f"--tls-auth-clients no --requirepass {self._password} --appendonly yes --appendfsync always "
            "--unixsocket redis.sock --logfile redis.log"
        )
        self._redis = subprocess.Popen(
            ["ip", "netns", "exec", self._hub, "redis-server", *options.split(), *more], cwd=self.folder
        )

        def answers():
            try:
                return self.redis.ping()
            except redis.RedisError:
                return False

        until(answers, "the shared Redis")

    def kill_redis(self):
        self._redis.kill()
        self._redis.wait()

    def add(self, name, cards=(), **settings):
        """A host that is wired up and not yet started."""
        box = self.hosts[name] = Box(cards, lab=True, **settings)
        box.name, box.work = name, self.work
        (box.folder / "bin").mkdir()
        (box.folder / "bin/simjob").symlink_to(box.simgpu / "bin/simjob")  # which finds its machine by its real path
        shutil.copy(box.simgpu / "bin/simjob", self.folder / "bin")  # for submit's own check
        box.environment["XDG_STATE_HOME"] = str(self.work / "state")
        namespace = f"{self._hub}-{name}"
        ip("netns", "add", namespace)
        ip(*f"-n {self._hub} link add to-{name} up master hub type veth peer eth0 netns {namespace}".split())
        ip("-n", namespace, "address", "add", f"10.77.0.{len(self.hosts) + 1}/24", "dev", "eth0")
        ip("-n", namespace, "link", "set", "eth0", "up")
        return box

    def join(self, box, **settings):
        address = {"redis": f"rediss://{REDIS_ADDRESS}:6380", "name": box.name, "first_uid": 1}
        files = {"password_file": str(self.folder / "password"), "ca_file": str(self.folder / "cert.pem")}
        box.configure(hosts=address | files | settings)
        return box

    def start(self, box):
        """`site/bin` holds this host's own simjob, and `site/local` is its own disk."""
        own_disk = box.folder / "local"
        own_disk.mkdir(exist_ok=True)
        box.environment["PATH"] = f"{self.folder}/bin:{os.environ['PATH']}"
        mounts = f"mount --bind {box.folder}/bin {self.folder}/bin && mount --bind {own_disk} {self.folder}/local"
        line = f"{mounts} && exec {GPUQ} daemon start --lab"
        started = box.popen("ip", "netns", "exec", f"{self._hub}-{box.name}", "sh", "-c", line)
        errors = started.communicate()[1]
        assert not started.returncode, errors
        return box

    def run(self, names, cards=(), **settings):
        """Starts these hosts, and waits until each sees all."""
        boxes = [self.join(self.add(name, cards, **settings)) for name in names]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(self.start, boxes))
        for box in boxes:
            until(lambda box=box: {host.name for host in glance(box).hosts} >= set(names), "the hosts to meet")
        return boxes

    def link(self, box, up):
        ip("-n", self._hub, "link", "set", f"to-{box.name}", "up" if up else "down")

    def cut_power(self, box):
        """By namespace, since a job's environment names the host that it came from."""

        def signal_all(number):
            listed = subprocess.check_output(["ip", "netns", "pids", f"{self._hub}-{box.name}"])
            pids = [pid for pid in map(int, listed.split()) if alive(pid)]
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            return pids

        signal_all(signal.SIGSTOP)
        until(lambda: not signal_all(signal.SIGKILL), "the host to die")

    def ledger(self):
        return [line | {"host": name} for name, box in self.hosts.items() for line in box.ledger()]

    def close(self):
        logs = [box.home.daemon_log.read_text() for box in self.hosts.values() if box.home.daemon_log.exists()]
        for box in self.hosts.values():
            box.close()
            ip("netns", "delete", f"{self._hub}-{box.name}")
        self.redis.close()
        self.kill_redis()
        ip("netns", "delete", self._hub)
        shutil.rmtree(self.folder)
        return "\n".join(logs)
