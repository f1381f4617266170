"""gpuq.Executor. Each test is a script, whose functions are in `__main__` as a notebook's are."""

import functools
import signal
from argparse import Namespace

import numpy
import pytest

from gpuq.api.calls.words import argument_words, names_of
from tests.box import until
from tests.conveniences.test_notebook import kernel
from tests.queue.test_api import run, start


def leftovers(box):
    return list((box.home.log_folder / "calls").iterdir())


def test_a_call_is_put_into_words_that_show_no_text():
    def train(*args, **kwargs): ...

    function = functools.partial(train, "token", batch=64)
    words = argument_words(function, [numpy.zeros((2, 3)), object()], {"config": Namespace(lr=0.1, sizes=[1, 2])})
    assert words[0].startswith("0=#") and words[1:] == ["1=[2x3]", "batch=64", "config.lr=0.1", "config.sizes=[2]"]
    assert names_of(function) == names_of(train) and names_of(train)[0] == "train"
    assert names_of(lambda: min) != names_of(lambda: max)


def test_results_and_exceptions_come_back(box):
    (box.work / "lib").mkdir()
    (box.work / "lib/helper.py").write_text("def double(x): return 2 * x")
    run(
        box,
        """
        import concurrent.futures as cf, dataclasses, stat, threading, traceback
        sys.path.append("lib")
        import helper

        @dataclasses.dataclass
        class Point:
            x: int
        class Odd(Exception):
            def __init__(self, first, second): super().__init__(first)
        def fail(error):
            raise error()
        model = [1]
        def where(optimizer):
            folder = os.environ["GPUQ_CALLS"]
            private = not any(os.stat(f"{folder}/{name}").st_mode & 0o077 for name in [".", "driver", *sys.argv[2:4]])
            return Point(helper.double(2)), os.getcwd(), sys.executable, optimizer["model"] is model, private

        def shifted(point): return Point(point.x + 1)
        def in_a_pool():
            with cf.ProcessPoolExecutor(1) as pool:
                return pool.submit(shifted, Point(1)).result() == Point(2)

        with gpuq.Executor(mem="1G") as executor:
            assert executor.submit(in_a_pool).result()
            future = executor.submit(where, {"model": model})
            assert future.result() == (Point(4), os.getcwd(), sys.executable, True, True)
            assert (future.job.info().name, future.job.info().reserved_mib) == ("where", 1024)
            results = executor.map(lambda a, b: (a + b[0], b is model), range(5), [model, [2]] * 3, chunksize=2)
            assert list(results) == [(1, True), (3, False), (3, True), (5, False), (5, True)]
            assert list(executor.map(abs, [-1, -1, -2], buffersize=2)) == [1, 1, 2] and not list(executor.map(abs, []))
            with pytest.raises(TypeError, match="pickle"):
                executor.submit(print, threading.Lock())

            expected = {
                executor.submit(fail, lambda: KeyError("k")): (KeyError, "in fail"),
                executor.submit(fail, lambda: Odd(1, 2)): (gpuq.JobFailed, "Odd: 1"),
                executor.submit(fail, lambda: RuntimeError("CUDA out of memory")): (gpuq.OutOfMemory, "ran out of"),
                executor.submit(threading.Lock): (TypeError, "cannot pickle"),
                executor.submit(os._exit, 0): (gpuq.JobFailed, "without returning"),
                executor.submit(os.abort): (gpuq.JobFailed, "signal 6"),
            }
            for future in cf.as_completed(expected):
                kind, text = expected.pop(future)
                printed = "".join(traceback.format_exception(future.exception()))
                assert type(future.exception()) is kind and text in printed, printed
        with pytest.raises(RuntimeError, match="shutdown"):
            executor.submit(print)
        with pytest.raises(gpuq.Refused, match="11"):
            gpuq.Executor(mem="80G").submit(print)
        """,
    )
    assert not leftovers(box)


def test_cancelling_limits_and_a_restart_of_the_daemon(box):
    run(
        box,
        """
        import concurrent.futures as cf, time
        def until(condition):
            while not condition():
                time.sleep(0.02)

        with gpuq.Executor(2, gpus=0) as executor:
            first, second, third = (executor.submit(time.sleep, 600) for _ in range(3))
            last = executor.submit(until, lambda: os.path.exists("go"))
            until(lambda: first.running() and second.running())
            assert third.job.info().state == "held"
            assert first.cancel() and cf.wait([first], 0).done and first.job.wait().state == "cancelled"
            until(third.running)
            second.job.cancel()
            with pytest.raises(cf.CancelledError):
                second.result()
            until(last.running)
            subprocess.run([sys.executable, "-m", "gpuq", "daemon", "restart"], check=True)
            open("go", "w").close()
            assert last.result() is None
            with pytest.raises(TimeoutError):
                next(executor.map(time.sleep, [600] * 100, timeout=0.2))
            third.cancel()
        assert gpuq.Sweep(last.job.id + 1).info().counts == {"cancelled": 100}
        """,
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_driver_leaves_nothing(make_box, number):
    box = make_box([11264]).start()
    driver = start(
        box,
        """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor = gpuq.Executor()
        future, results = executor.submit(time.sleep, 600), executor.map(time.sleep, [600] * 50)
        if not os.fork():
            os._exit(len(sys.stdin.read()))
        print("queued")
        future.result()
        """,
    )
    assert driver.stdout.readline() == "queued\n"
    driver.send_signal(number)
    assert (box.ended(1).state, box.ended(2).counts) == ("cancelled", {"cancelled": 50})
    until(lambda: not leftovers(box), "the pickles to go")


def test_memory_is_learned_for_each_function(box):
    said = run(
        box,
        """
        def hold(mib):
            subprocess.run(["simjob", "--mib", str(mib), "--seconds", "1.5"], check=True)
        def small(): hold(500)
        def large(): hold(5000)
        for _ in range(2):
            with gpuq.Executor(mem="auto") as executor:
                futures = [executor.submit(each) for each in (small, large)]
        print(*(future.job.info().reserved_mib for future in futures))
        """,
    )
    small, large = map(int, said.split())
    assert small < 2500 and large > 5000


@pytest.mark.extended
def test_a_notebook_runs_its_functions_and_a_restart_cancels_them(box):
    with kernel(box) as (manager, cell):
        cell("import gpuq, time\nscale = 3\ndef scaled(x): return scale * x\nexecutor = gpuq.Executor()")
        assert cell("print(executor.submit(scaled, 2).result())") == "6"
        assert cell("scale = 4\nprint(*executor.map(scaled, [2]))") == "8"
        job = int(cell("print(executor.submit(time.sleep, 600).job.id)"))
        manager.restart_kernel(now=True)
        assert box.ended(job).state == "cancelled"
