"""Work that a command left running, judged without any real process."""

from gpuq.execution.background import POLL_S, Background
from gpuq.host.processes import Process, ProcessId

NO_SUCH_PID = 2**22 + 1


def test_a_failure_counts_though_the_process_was_seen_gone_before_it_was_reaped():
    training = Process(ProcessId(NO_SUCH_PID, 1), "python", parent=1, session=1, cpu_s=0, rss_mib=1)
    background = Background(0)
    assert background.is_at_work([training], [NO_SUCH_PID], 0)
    background.is_at_work([], [], POLL_S)
    background.note_exit(NO_SUCH_PID, 3)
    assert background.failure == ("python", 3)
