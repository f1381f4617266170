"""The way to the Redis that several hosts share."""

import ssl
import stat
from pathlib import Path
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gpuq.errors import Refused
from gpuq.models.settings import Hosts

TIMEOUT_S = 3
# Each new one holds up the daemon while it loads certificates, so a crowd of requests takes turns on a few.
CONNECTIONS = 6


def connect_shared(settings: Hosts) -> Redis:
    """Whoever can write to this Redis can run jobs as any user, so nothing less than TLS and a password will do."""
    try:
        address = urlsplit(settings.redis or "")
        if address.scheme != "rediss" or not address.hostname or address.password or address.query:
            raise Refused(
                "hosts.redis must use TLS, and hold no password or options: write it like rediss://HOST:6380."
            )
        pool = BlockingConnectionPool.from_url(
            address.geturl(),
            password=_password(settings),
            ssl_ca_certs=_authority(settings),
            ssl_cert_reqs="required",
            ssl_check_hostname=True,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=CONNECTIONS,
            timeout=TIMEOUT_S,
        )
    except ValueError as error:
        raise Refused(f"hosts.redis is not an address ({error}): write it like rediss://HOST:6380.") from None
    return Redis.from_pool(pool)


def _password(settings: Hosts) -> str:
    if not settings.password_file:
        raise Refused("A shared Redis needs a password: put it in a file of root's, and set hosts.password_file.")
    path = Path(settings.password_file)
    try:
        status, password = path.stat(), path.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise Refused(f"hosts.password_file cannot be read ({error}): correct its path.") from None
    if status.st_uid or stat.S_IMODE(status.st_mode) & 0o077 or not password:
        raise Refused(f"{path} must hold the password, and be root's alone: chown root and chmod 600 it.")
    return password


def _authority(settings: Hosts) -> str | None:
    if not settings.ca_file:
        return None
    try:
        ssl.create_default_context(cafile=settings.ca_file)
    except OSError, ValueError:
        way_out = "name the PEM file that the shared Redis's certificate is signed with"
        raise Refused(f"hosts.ca_file, {settings.ca_file}, holds no certificate that can be read: {way_out}.") from None
    return settings.ca_file
