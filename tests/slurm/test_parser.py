"""How a script is read, with no daemon."""

import io
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpuq.errors import Refused
from gpuq.models.spec import parse_spec
from gpuq.slurm.directives import read_header, split_words
from gpuq.slurm.options import SBATCH, CommandLine
from gpuq.slurm.values import parse_time
from gpuq.submission import script
from gpuq.submission.command import Draft, has_directives
from gpuq.submission.script import follow_directives, follow_script
from gpuq.submission.sweeps import read_commands
from tests.slurm.cases import ACCEPTED, DEFAULTS, REFUSED, script_with

quickly = settings(max_examples=150)


@pytest.fixture(autouse=True, scope="module")
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scripts"))
        patch.setattr(script, "_part_of_a_name", lambda _: None)  # it would ask the daemon
        yield


def read(text, environment=None, **flags):
    Path("job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    draft = Draft(argv=("job.sh",), spec=parse_spec(flags), environment=environment or {})
    follow_directives(draft)
    return draft


def figures(draft):
    spec = draft.spec
    cpus, minutes = int(draft.batch.variables["SLURM_CPUS_ON_NODE"]), spec.time_s and spec.time_s / 60
    return {"name": spec.name, "minutes": minutes, "gpus": spec.gpus, "cpus": cpus, "ram_mib": spec.ram_mib}


@pytest.mark.parametrize(("directives", "expected"), ACCEPTED)
def test_each_form_asks_for_what_it_does_on_slurm(directives, expected):
    draft = read(script_with(directives))
    assert figures(draft) == DEFAULTS | expected
    assert draft.spec.mem is None


@pytest.mark.parametrize(
    ("directives", "problem"),
    [
        *REFUSED,
        ("--dependency=aftercorr:3", "cannot wait for"),
        ("--begin=soon", "not a time"),
        ("--gres=gpumem:lots", "not a size"),
        ("-J \u201ctwo words\u201d", "plain quotes"),
        ("hetjob", "several parts"),
        ("--container-image=ubuntu", "starts no container"),
        ("--GRES=gpu:1", "write --gres"),
        ("--chdir=/no/such/folder", "no folder"),
        ("--output=/dev/null/x.out", "not yours to write"),
    ],
)
def test_a_refusal_names_the_line(directives, problem):
    with pytest.raises(Refused, match=rf"^job.sh, line 3: .*{re.escape(problem)}"):
        read(script_with(f"--qos=any\n{directives}"))


@pytest.mark.parametrize(
    ("directives", "fields"),
    [
        ("--gres=gpu:2,gpumem:8G", {"gpus": 2, "mem": 8192}),
        ("--gres=gpumem:16384m", {"gpus": None, "mem": 16384}),
        ("--gres=gpu:4\n--gres=gpumem:8G", {"gpus": 4, "mem": 8192}),
        ("--gres=gpumem:8G\n--gres=gpu:4", {"gpus": 4, "mem": 8192}),
        ("--gres=gpumem:8G\n--gres=none", {"gpus": 0, "mem": None}),
        ("--gpus=1 --exclusive", {"mem": "whole"}),
        ("--gres=gpumem:8G --exclusive", {"mem": 8192}),
        ("--gres='GPU:2, gpumem:8g'", {"gpus": 2, "mem": 8192}),
        ("--gres=GPUMEM:Auto --gpus=1", {"mem": "auto"}),
        ("-d afterok:1:2,afternotok:3,singleton", {"after": (1, 2), "after_failure": (3,), "singleton": True}),
        ("--qos=preemptible --requeue", {"preemptible": True}),
        ("--begin=2035-01-01T00:00+00:00", {"begin_at": 2051222400}),
    ],
)
def test_what_goes_into_the_job_spec(directives, fields):
    draft = read(script_with(directives))
    assert {name: getattr(draft.spec, name) for name in fields} == fields
    assert not any("Ignored" in warning for warning in draft.warnings)


@pytest.mark.parametrize("folder", ["/dev/null/scratch/ann", "$HOME/logs"])
def test_logs_in_a_folder_of_the_cluster_go_to_the_default_file(folder):
    draft = read(script_with(f"-G1 -o {folder}/%j.out\n-e {folder}/%j.err"))
    assert (draft.spec.output, draft.batch.error) == (os.path.abspath("slurm-%j.out"), None)
    assert [re.findall(r"line \d|--\w+", text) for text in draft.warnings] == [
        ["line 2", "--output"],
        ["line 3", "--error"],
    ]
    draft = Draft(argv=("job.sh",), spec=parse_spec({}), environment={})
    with pytest.raises(Refused, match="not yours to write"):
        follow_script(draft, "true", CommandLine(["-o", f"{folder}/%j.out"], SBATCH).options)


def test_the_count_of_ranks_is_set_only_for_a_script_that_states_and_reads_it():
    def ranks(directives, body):
        return read(script_with(directives, body)).batch.variables.get("SLURM_NTASKS")

    assert ranks("-n 4", "export WORLD_SIZE=$SLURM_NTASKS") == "4"
    assert ranks("-n 4", "python train.py ${SLURM_NTASKS:-1}") is None
    assert ranks("-G 4", "echo $SLURM_NTASKS") is None


def test_a_job_does_not_inherit_the_tasks_of_a_step():
    assert read(script_with("-J x"), {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "A": "b"}).environment == {"A": "b"}


def test_the_command_line_of_sbatch_overrides_everything_and_adds_gpu_memory():
    draft = Draft(argv=("tmpab12cd34.sh",), spec=parse_spec({}), environment={"SBATCH_TIMELIMIT": "2"})
    text = script_with("-J fit -t 1 --gres=gpu:2", "#GPUQ --time 3m --mem 1G\ntrue")
    follow_script(draft, text, CommandLine(["-t4", "--gres=gpumem:auto"], SBATCH).options)
    assert (draft.spec.time_s, draft.spec.gpus, draft.spec.mem) == (240, 2, "auto")
    assert draft.argv == ("/bin/bash", "(fit)")  # the same for each of a tool's scripts, so that auto can learn


def test_flags_override_gpuq_lines_then_variables_then_directives():
    text = script_with("-J slurm -t 1 --gpus=4 --mem=1G", "#GPUQ --time 3m --gpus 2 --mem 8G\ntrue")
    draft = read(text, {"SBATCH_TIMELIMIT": "2", "SBATCH_JOB_NAME": "variable"}, gpus=1)
    assert figures(draft) == {"name": "variable", "minutes": 3, "gpus": 1, "cpus": 1, "ram_mib": 1024}
    assert draft.spec.mem == 8192


@pytest.mark.parametrize("options", ["--notify --notify-on fail", "--notify-on fail --notify"])
def test_notify_on_narrows_notify(options):
    assert read(f"#GPUQ {options}").spec.occasions == ("fail",)


def test_lines_that_slurm_would_skip_are_skipped_and_the_likely_slips_named():
    lines = ["#!/bin/sh", "##SBATCH -G1", "# SBATCH -G1", " #SBATCH -G1", "#SBACTH -G1", "#sbatch -G1", "#SBATCH", "id"]
    draft = read("\n".join([*lines, "#SBATCH -G1", "echo $SLURM_GTIDS ${SLURM_NTASKS:-1} $SLURM_JOB_ID"]))
    assert draft.spec.gpus == 0
    mistakes, late, no_gpu, unset = draft.warnings
    assert "lines 4, 5, 6" in mistakes and "line 9" in late and "names no GPU" in no_gpu
    assert re.findall(r"SLURM_\w+", unset) == ["SLURM_GTIDS"]


def test_a_script_that_only_writes_slurm_scripts_stays_an_ordinary_program():
    draft = read("#!/bin/sh\n#GPUQ --mem 2G\ncat >other.sh <<END\n#SBATCH --gpus=8\nEND\n")
    assert (draft.argv, draft.batch, draft.warnings) == (("job.sh",), None, [])
    assert (draft.spec.mem, draft.spec.gpus) == (2048, None)


def test_site_options_are_named_in_one_line():
    draft = read(script_with('-p gpu -A lab\n--constraint="a|b" --image docker:x\n--gres=gpu:a100:1,tmpdisk:16g'))
    (remark,) = draft.warnings
    assert remark.endswith(": --partition, --account, --constraint, --image, --gres=tmpdisk:16g, GPU type a100.")


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_script_saved_elsewhere_reads_the_same(ending, encoding):
    text = script_with("-J name\n--gpus=2")
    assert read(text.replace("\n", ending).encode(encoding)) == read(text)
    assert has_directives("job.sh")


def test_a_missing_interpreter_is_blamed_on_the_first_line():
    with pytest.raises(Refused, match=r"job.sh needs /opt/site/zsh, .* #! line"):
        read("#!/opt/site/zsh -l\n#SBATCH -G1\n")


def test_a_list_of_commands_pasted_from_a_page_keeps_hard_spaces_only_in_quotes():
    commands = read_commands(io.StringIO("echo\xa0'a\xa0b'\necho\xa0a\xa0|\xa0cat\n"), "list")
    assert commands == (("echo", "a\xa0b"), ("bash", "-c", "echo a | cat"))


def test_utf16_is_refused_by_its_cause():
    with pytest.raises(Refused, match="save it as UTF-8"):
        read(script_with("--gpus=1").encode("utf-16"))
    assert has_directives("job.sh")


@quickly
@given(st.lists(st.text(st.characters(exclude_characters="\n"))))
def test_quoted_words_come_back_as_they_were(words):
    assert split_words(" ".join(map(shlex.quote, words)) + " # it's a comment") == words


@quickly
@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_every_spelling_of_a_time_agrees(days, hours, minutes, seconds):
    all_hours = 24 * days + hours
    all_minutes = 60 * all_hours + minutes
    spellings = f"{days}-{hours}:{minutes}:{seconds}", f"{all_hours}:{minutes:02}:{seconds}", f"{all_minutes}:{seconds}"
    assert {parse_time(text) for text in (*spellings, str(all_minutes + 1))} == {60 * (all_minutes + 1)}


@quickly
@given(st.data(), st.dictionaries(st.sampled_from("AJqtGco"), st.from_regex(r"[\w%:][\w%:=-]{0,8}", fullmatch=True)))
def test_the_syntax_of_an_option_does_not_matter(data, values):
    text = "#SBATCH"
    for letter, value in values.items():
        name = SBATCH.short[letter]
        text += data.draw(st.sampled_from([" ", "\t", "  # x\n\n#SBATCH ", "\n##SBATCH -N9\n#SBATCH  "]))
        forms = [f"--{name}={value}", f"--{name} '{value}'", f"-{letter}{value}", f'-{letter} "{value}"']
        text += data.draw(st.sampled_from(forms))
    found = read_header(text, "job.sh").sbatch
    assert {name: each.value for name, each in found.items()} == {SBATCH.short[k]: v for k, v in values.items()}


_VALUES = st.text("0123456789:-,%@=gpuGB. '\"\\\u00b2\u0663", max_size=12) | st.text(max_size=8)
_OPTIONS = st.sampled_from(sorted(script._FOLLOWED))


@settings(max_examples=400)
@given(st.sampled_from(["#SBATCH", "#SBATCH", "#GPUQ"]), st.lists(st.tuples(_OPTIONS, _VALUES), max_size=2))
@example("#SBATCH", [("dependency", "0")])
def test_any_value_is_read_or_refused(prefix, options):
    with suppress(Refused):
        draft = read("".join(f"{prefix} --{name}={value}\n" for name, value in options))
        assert not draft.batch or os.path.isabs(draft.spec.output)
