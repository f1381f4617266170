"""A process's exit status from the kernel's process connector, which is open to root, and to all from Linux 6.6."""

import ctypes
import os
import re
import socket
import struct
from contextlib import suppress

# From linux/connector.h and linux/cn_proc.h. An event follows a netlink header and a connector header.
_NETLINK_CONNECTOR, _PROC, _LISTEN, _DONE = 11, 1, 1, 3
_EXIT, _KIND_AT, _PID_AT, _STATUS_AT = 0x80000000, 36, 52, 60
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC
_SO_ATTACH_FILTER = 26
# The kernel sends the event just after it has told the parent.
EVENT_WITHIN_S = 0.1


def tells_everyone() -> bool:
    return [int(number) for number in re.findall("[0-9]+", os.uname().release)[:2]] >= [6, 6]


def listen_for_exit(pid: int) -> socket.socket | None:
    """A socket that will get that one event, and so needs no reading until then."""
    with suppress(OSError):
        if os.stat("/proc/self/ns/pid").st_ino != _HOSTS_PID_NAMESPACE:
            return None  # events carry the host's pids
        events = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_CONNECTOR)
        try:
            _accept_only_exit_of(pid, events)
            events.bind((0, _PROC))
            events.send(struct.pack("IHHII4IHHI", 40, _DONE, 0, 0, 0, _PROC, _PROC, 0, 0, 4, 0, _LISTEN))
            return events
        except OSError:
            events.close()
    return None


def exit_status(events: socket.socket) -> int | None:
    with suppress(OSError, struct.error):
        events.settimeout(EVENT_WITHIN_S)
        event, (sender, _) = events.recvfrom(256, socket.MSG_PEEK)
        return None if sender else int(struct.unpack_from("i", event, _STATUS_AT)[0])  # the kernel is 0
    return None


def _accept_only_exit_of(pid: int, events: socket.socket) -> None:
    load, jump_if_equal, keep_bytes = 0x20, 0x15, 0x06  # classic BPF, which reads words as big-endian
    program = [
        *((load, 0, 0, _KIND_AT), (jump_if_equal, 0, 3, socket.htonl(_EXIT))),
        *((load, 0, 0, _PID_AT), (jump_if_equal, 0, 1, socket.htonl(pid))),
        *((keep_bytes, 0, 0, 256), (keep_bytes, 0, 0, 0)),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    events.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
