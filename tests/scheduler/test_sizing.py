from dataclasses import replace

import pytest

from gpuq.scheduler.estimator import program_name, signature_of

from .lab import CAPACITY, DAY, G, Lab, card


def size(lab: Lab, command: str, user: str = "ann", **fields: int) -> int | None:
    return lab.start(user, command, auto_mem=True, **fields).reserved_mib


def test_with_nothing_to_go_on_a_job_gets_a_whole_card() -> None:
    lab = Lab()
    lab.remember("train.py", "bob", need_mib=2000)
    lab.remember("other.py", need_mib=2000)
    lab.remember("train.py", need_mib=600, succeeded=False, seconds=20)
    assert size(lab, "train.py") is None


def test_the_same_arguments_outweigh_similar_ones() -> None:
    lab = Lab()
    lab.remember("train.py --batch 32", need_mib=2000)
    lab.remember("train.py --batch 256", need_mib=7000)
    start = lab.start(command="train.py --batch 32", auto_mem=True)
    assert start.reserved_mib == 2200
    assert start.why.endswith("given 2.1G because the same command needed 2G")


def test_the_margin_narrows_as_similar_runs_agree() -> None:
    lab = Lab()
    lab.remember("train.py --seed 0", need_mib=2000)
    assert size(lab, "train.py --seed 99") == 2700
    for seed in range(1, 5):
        lab.remember(f"train.py --seed {seed}", need_mib=2000)
    assert size(lab, "train.py --seed 99") == 2300


def test_the_most_similar_runs_are_heeded() -> None:
    lab = Lab()
    for model, mib in [("small", 2000), ("large", 8000)]:
        for seed in range(8):
            lab.remember(f"train.py --model {model} --seed {seed}", need_mib=mib)
    assert size(lab, "train.py --model small --seed 99") == pytest.approx(2260, abs=5)


def test_a_first_run_takes_ample_room_but_prefers_an_empty_card() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, mem_mib=3 * G)
    assert size(lab, "a.py") is None
    assert size(lab, "b.py") == CAPACITY - 3 * G


def settle(lab: Lab, job: int, mib: int) -> None:
    lab.observe(job, used_mib={0: mib}, need_mib=mib, early_need_mib=mib, warm=True)


def test_room_is_lent_only_on_the_evidence_of_a_whole_run() -> None:
    lab = Lab(gpus=1)
    first = lab.start(command="train.py --seed 1", auto_mem=True).job
    neighbour = lab.submit("bob", mem_mib=4 * G)
    settle(lab, first, 2000)
    lab.wait(DAY)
    assert not lab.step()
    # That run tripled its memory at its first validation.
    lab.remember("train.py --seed 0", need_mib=4500, early_need_mib=1500)
    assert list(lab.step()) == [neighbour]
    assert lab.running[first].reserved_mib == 6600


def test_a_size_that_has_served_never_grows() -> None:
    lab = Lab()
    lab.remember("train.py", need_mib=3900, reserved_mib=4000)
    assert size(lab, "train.py") == 4000


def test_failures_erase_nothing() -> None:
    lab = Lab()
    lab.remember("train.py", need_mib=2000)
    for _ in range(100):
        lab.remember("train.py", need_mib=450, succeeded=False, seconds=1)
    assert size(lab, "train.py") == 2200


def test_siblings_learn_of_a_shortage_until_its_command_has_run() -> None:
    lab = Lab()
    lab.remember("train.py --seed 0", need_mib=2000)
    lab.remember("train.py --seed 1", succeeded=False, out_of_memory_at_mib=2700)
    assert size(lab, "train.py --seed 2") == 5400
    lab.remember("train.py --seed 1", need_mib=3000)
    assert size(lab, "train.py --seed 1") == 3300


def test_edited_code_is_trusted_less() -> None:
    lab = Lab()
    lab.remember("train.py", need_mib=2000)
    job = lab.backlog[lab.submit(command="train.py", auto_mem=True)]
    lab.backlog.add(replace(job, signature=replace(job.signature, version="edited")))
    assert lab.step()[job.id].reserved_mib == 2700


@pytest.mark.parametrize(("failed_at", "restarts", "mib"), [(2200, 1, 4400), (5000, 1, None), (1000, 3, None)])
def test_each_restart_gets_more_up_to_a_whole_card(failed_at: int, restarts: int, mib: int | None) -> None:
    lab = Lab()
    lab.remember("train.py", need_mib=2000)
    assert size(lab, "train.py", failed_at_mib=failed_at, restarts=restarts) == mib


def test_a_job_that_outgrew_a_small_card_waits_for_a_large_one() -> None:
    lab = Lab(gpus=2)
    lab.cards[1] = card(1, capacity_mib=24 * G)
    lab.occupy(1)
    lab.submit(auto_mem=True, failed_at_mib=11 * G, restarts=1)
    assert not lab.step()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -u train.py --token secret", "train.py"),
        ("env A=1 python3.11 -m pkg.train", "pkg.train"),
        ("torchrun --nproc-per-node 2 src/train.py", "train.py"),
        ("python -c secret", "python"),
        ("./run --secret", "run"),
    ],
)
def test_a_program_is_named_without_its_arguments(command: str, name: str) -> None:
    assert program_name(command.split()) == name


def test_a_program_is_a_script_in_a_folder() -> None:
    def program(folder: str, command: str) -> str:
        return signature_of("ann", folder, command.split()).program

    assert program("/a", "python train.py 1") == program("/a", "python3 -u ./train.py 2")
    assert program("/a", "python train.py") != program("/b", "python train.py")
    assert program("/a", "python -c one") != program("/a", "python -c two")
