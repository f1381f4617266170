"""The manual's commands work, and its links lead somewhere."""

import re
import shlex
import sys

import pytest
import typer

from gpuq.cli import build
from gpuq.cli.commands import MODULES
from scripts import reference
from tests.box import GPUQ, ROOT

PAGES = sorted(page for pattern in ("*.md", "sim*/README.md", "docs/*.md") for page in ROOT.glob(pattern))
# These never end, or change the machine. Their words are checked here, and they have tests of their own.
NOT_RUN_HERE = re.compile(r"sudo |GPUQ_HOME=|gpuq (top|web|install|uninstall|daemon run)|--watch|--host|--notify")
STAND_INS = {
    "train.py": "print('trained')\n",
    "debug.py": "print('debugged')\n",
    "examples/train_pytorch.py": "print('trained')\n",
    "commands.txt": "python train.py\n",
    "job.sbatch": "#!/bin/sh\n#SBATCH --gpus=1\n",
}


def shell_lines(page):
    lines = re.findall(r"(?m)^    (?:\$ )?((?:sudo |GPUQ_HOME=\S+ \S* ?)*gpuq .*)", page.read_text())
    return [re.sub(r"\s+# .*", "", line) for line in lines]


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


def mentions(page):
    inline = re.findall(r"`(?:sudo )?(gpuq [^`]+)`", page.read_text())
    return [*inline, *(line[line.rindex("gpuq ") :] for line in shell_lines(page))]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.reference(), "run .venv/bin/python scripts/reference.py"


def test_every_command_and_option_that_is_mentioned_exists():
    root, seen = typer.main.get_command(build(*MODULES)), 0
    for page in PAGES:
        for mention in mentions(page):
            command, words = root, shlex.split(mention.replace("\\|", "|"))[1:]
            while words and hasattr(command, "commands") and not words[0].startswith("-"):
                name = words.pop(0).partition("|")[0]
                assert name in command.commands, f"{page.name}: {mention}"
                command = command.commands[name]
            options = {name: parameter for parameter in command.params for name in parameter.opts}
            while words and (words[0].startswith("-") or command.name not in ("submit", "run")):
                word = words.pop(0).strip("[]").partition("=")[0]
                if word.startswith("-") and word not in ("-", "--help"):
                    assert word in options, f"{page.name}: {mention}"
                    words = words if options[word].is_flag else words[1:]
            seen += 1
    assert seen > 50


@pytest.mark.extended
@pytest.mark.parametrize(
    "page", [page for page in PAGES if shell_lines(page) or python_blocks(page)], ids=lambda p: p.name
)
def test_the_examples_run(make_box, page):
    box = make_box()
    for name, text in STAND_INS.items():
        (box.work / name).parent.mkdir(exist_ok=True)
        (box.work / name).write_text(text)
    for name, target in {"gpuq": GPUQ, "python": sys.executable}.items():
        (box.simgpu / "bin" / name).symlink_to(target)
    # The ids that examples name are those of jobs with samples.
    sweep = box.submit("--array", "1-12", "--mem", "2G", "simjob", "--mib", "500", "--seconds", "0.5")
    box.gpuq("wait", sweep)
    examples = [["bash", "-c", line] for line in shell_lines(page) if not NOT_RUN_HERE.search(line)]
    for argv in [*examples, *([sys.executable, "-c", block] for block in python_blocks(page))]:
        child = box.popen(*argv)
        said, errors = child.communicate(timeout=60)
        assert child.returncode == 0, f"{argv[-1]}\n{said}{errors}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
