"""Redis as people come to have it."""

import os

from gpuq.protocol import Cancel, Message
from gpuq.store.program import find_server


def test_a_redis_that_is_linked_onto_the_path_alone_is_still_repaired(make_box):
    box = make_box()
    (box.simgpu / "bin/redis-server").symlink_to(find_server())  # as scripts/setup advises
    job = box.start().queue(["true"])
    box.ended(job)
    box.ask(Cancel(ids=(job,)), Message)  # answered once all is stored
    box.kill("daemon")
    box.kill("redis")
    with next(path for path in box.home.redis.rglob("*.aof") if "base" not in path.name).open("ab") as file:
        file.write(b"\0" * 64)
    assert "was damaged" in " ".join(box.gpuq("status").stdout.split())
    assert box.show(job).state == "succeeded"


def test_redis_starts_for_someone_whose_locale_is_not_installed(make_box):
    box = make_box()
    # Newer versions exit when they cannot set the locale, and this makes any version do so.
    program = box.simgpu / "bin/redis-server"
    program.write_text(f'#!/bin/sh\n[ -z "$(locale 2>&1 >/dev/null)" ] && exec {os.path.abspath(find_server())} "$@"\n')
    program.chmod(0o755)
    box.environment["LANG"] = "xx_XX.UTF-8"
    job = box.start().queue(["sh", "-c", "echo $LANG"])
    box.printed(job, "xx_XX.UTF-8")
