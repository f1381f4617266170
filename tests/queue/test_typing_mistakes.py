"""A mistake in a submit gets a remark or a refusal that names it, and what can be meant gets neither."""

import shlex
import sys

import pytest

from tests.box import GPUQ, Box

FILES = {
    "train.py": "print('trained')\n",
    "own.py": "import os\nOPTION, FOLD = '--mem', os.environ['GPUQ_SWEEP_INDEX']\n",
    "data.csv": "1,2\n",
    "empty.sbatch": "",
    "nb.ipynb": "{}\n",
    "job.sbatch": "#!/bin/sh\n#SBATCH --gpus=1\n",
    "onto_itself.sbatch": "#!/bin/sh\n#SBATCH --gpus=1 --error=%x\n",
    "fold.sbatch": "#!/bin/sh\n#SBATCH --gpus=1 --array=1-3\necho $SLURM_ARRAY_TASK_ID\n",
    "huge.sbatch": "#!/bin/sh\n#SBATCH --gpus=1 --mem=50T\n",
    "huge_cpus.sbatch": "#!/bin/sh\n#SBATCH --gpus=1 -c 4 --mem-per-cpu=9000G\n",
    "typo.txt": "true\n\n# the next\npyhton train.py\n",
    "folds.txt": "python own.py\n",
    "jobs.txt": "python train.py\npython trian.py\n",
}


@pytest.fixture(scope="module")
def box():
    """One for the whole file, since no test here disturbs it."""
    shared = Box().start()
    for program in ("python", "Rscript", "julia"):
        (shared.simgpu / "bin" / program).symlink_to(sys.executable)
    for name, text in FILES.items():
        (shared.work / name).write_text(text)
    (shared.work / "lr=1").mkdir()
    (shared.work / "link").symlink_to("data.csv")
    yield shared
    assert "Traceback" not in shared.close()


def remarks(box, typed):
    lines = box.gpuq("submit", "--dry-run", *shlex.split(typed)).stderr.splitlines()[:-1]
    return [line for line in lines if not line.startswith("Read as: ")]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("python train.py --mem 8G --time=2h", "--mem 8G --time 2h goes to your program: gpuq's own options go before"),
        ("python train.py --a {a} --sweep a=1,2", "--sweep a=1,2 goes to your program"),
        ("python train.py --gpus 2", "the job gets one GPU"),
        ("env A=1 python -u trian.py", "no trian.py"),
        ("--sweep model=train,gone python {model}.py", "no gone.py"),
        ("--file jobs.txt", "no trian.py"),
        ("--sweep seed=1-3 echo {seed}", "write seed=1..3"),
        ("--sweep lr=[1,2] echo {lr}", "commas alone"),
        ("--array 1-3 python train.py", "put {index} in the command"),
        ("huge.sbatch", "line 2: --mem=50T is more RAM than this machine has, so the job gets what there is"),
        ("huge_cpus.sbatch", "line 2: --mem-per-cpu=9000G, or 36000G in all, is more RAM"),
    ],
)
def test_a_likely_slip_is_queued_with_a_remark(box, typed, said):
    (remark,) = remarks(box, typed)
    assert said in remark


@pytest.mark.parametrize(
    "typed",
    [
        "--mem 8G --gpus 2 python train.py --mem 8G --gpus 2 --time 100 --out new.py",
        "--array 1-3 python own.py --mem 8G",
        "--sweep layers=1-3,4-6 --sweep shape=[1],[2] python -m absent {layers} {shape}",
        "--output data.csv python train.py",
        "fold.sbatch",
        "--array 1-3 --file folds.txt",
        "--sweep month=2024-01 --sweep ratio=16:9 echo {month} {ratio}",
        "Rscript -e 'print(1)'",
        "julia -O 3 train.py",
        "env A=1 python -u lr=1/../train.py data",
    ],
)
def test_what_can_be_meant_gets_no_remark(box, typed):
    assert not remarks(box, typed)


def test_a_script_in_a_snapshot_is_read_before_a_remark(box):
    assert not box.gpuq("submit", "--snapshot", "--array", "1-2", "python", "own.py", "--mem", "8G").stderr


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--output train.py python train.py", "train.py, which is code"),
        ("--output link python train.py --data=data.csv", "link, which the command names"),
        ("--output data.csv bash -c 'wc <./data.csv'", "data.csv, which the command names"),
        ("--sweep set=new,data --output {set}.csv cat {set}.csv", "data.csv, which the command names"),
        ("--output job.sbatch job.sbatch", "job.sbatch, which the command names"),
        ("onto_itself.sbatch", "--error would write the log over"),
        ("--output jobs.txt --file jobs.txt", "put {id} in its name"),
        ("--sweep lr={0.1,0.2} python train.py {lr}", "like --sweep lr=0.1,0.2"),
        ("--sweep a=1,2 b=3,4 echo {a} {b}", "--sweep before each"),
        ("--array {1..3} echo {index}", "no braces"),
        ("--sweep a=1,2 a={a} python train.py", "put `env` before it"),
        ("CUDA_VISIBLE_DEVICES=1 python train.py", "write --gpu-ids 1 in its place"),
        ("CUDA_VISIBLE_DEVICES=2,3 python train.py", "--gpu-ids 2,3 --gpus 2"),
        ("nb.ipynb", "`jupyter nbconvert --to notebook --execute nb.ipynb`"),
        ("empty.sbatch", "is empty"),
        ("--mem=32G job.sbatch", "for host RAM, which is sbatch's --mem, write --ram"),
        ("--ram 50T huge.sbatch", "gpuq: --ram 51200G is more"),
        ("--mem 8 true", "write 8G for gigabytes.\n"),
        ("--mem 512 true", "512M"),
        ("--time 90 true", "90s for seconds"),
        ("--after 1-20000 true", "at most 10,000 ids"),
        ("--file typo.txt", "typo.txt, line 4: There is no program 'pyhton'"),
    ],
)
def test_a_refusal_names_the_true_cause(box, typed, said):
    child = box.popen("bash", "-c", f"{GPUQ} submit {typed}")
    _, refusal = child.communicate(timeout=60)
    assert (child.returncode, refusal.count("\n")) == (2, 1) and said in refusal


def test_python3_is_named_where_there_is_no_python(box, tmp_path):
    (tmp_path / "python3").symlink_to(sys.executable)
    assert "write python3" in box.refusal("submit", "python", "train.py", env={"PATH": str(tmp_path)})


def test_an_earlier_log_is_written_over_though_the_command_names_it(box):
    for word in ("first", "second"):
        job = box.ended(box.submit("--output", "run.txt", "echo", word, "run.txt")).id
        assert box.printed(job, "succeeded").startswith(word)
