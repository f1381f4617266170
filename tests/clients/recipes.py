"""Takes the recipes from their page."""

import re

from tests.box import ROOT


def recipe(box, heading):
    """Writes the section's files, which begin with their name in a comment, and returns its other blocks."""
    page = (ROOT / "docs/recipes.md").read_text()
    section = re.search(rf"(?ms)^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", page)[1]
    commands = []
    for block in re.findall(r"(?ms)^```\w+\n(.*?)^```", section):
        if file := re.match(r"# (\S+)\n", block):
            (box.work / file[1]).write_text(block[file.end() :])
        else:
            commands.append(block)
    return commands


def reach_time_limit(box, job, warning_s):
    """Moves the running job's limit so that its signal is due, and back once the job waits for its next attempt."""
    box.gpuq("drain")
    box.gpuq("edit", job, "--time", f"{warning_s + 2}s")
    box.when(job, lambda view: view.state != "running", "to be stopped")
    assert box.show(job).state == "queued", box.log(job)
    box.gpuq("edit", job, "--time", "1h")
    box.gpuq("resume")
