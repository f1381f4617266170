"""What .importlinter cannot check."""

import sys
from graphlib import TopologicalSorter

import grimp

from tests.box import until


def test_no_modules_import_each_other_in_a_cycle():
    """The contract on siblings misses a cycle through a package's own `__init__`."""
    graph = grimp.build_graph("gpuq", cache_dir=None)
    assert "gpuq.cluster.multi_host" in graph.find_modules_directly_imported_by("gpuq.daemon.__main__")  # a lazy import
    TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()


def test_a_daemon_with_one_host_does_not_load_the_cluster(box):
    box.gpuq("daemon", "stop", code=None)
    with open(box.folder / "imports", "w") as imports:
        command = [sys.executable, "-X", "importtime", "-m", "gpuq.daemon", box.home.folder, "--foreground"]
        box.popen(*command, stderr=imports)
    until(lambda: "Serving" in (box.folder / "imports").read_text(), "the daemon")
    imported = (box.folder / "imports").read_text()
    assert "gpuq.daemon.cluster" in imported and "gpuq.cluster" not in imported
