"""What each sample means for the running jobs: their usage, who is over, and who is to blame for a failure."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

from gpuq.caps.peaks import Report, framework_peak, read_reports
from gpuq.daemon.attempts import MAX_ROOTS, Attempts
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.run import RunningAttempt
from gpuq.execution.out_of_memory import remedy
from gpuq.host.attribution import Attribution
from gpuq.host.open_files import OpenFiles, OpenFileScanner
from gpuq.host.reading import BROKEN, SILENT
from gpuq.models.job import Stop
from gpuq.models.states import Reason
from gpuq.models.usage import LATE_S, FrameworkPeak, Sample, Share, add_sample
from gpuq.scheduler.overuse import Outside, Overuse, crowded_by, outside, overuses
from gpuq.store.samples import SampleFiles
from gpuq.text import printable
from gpuq.units import MIB, format_size

# A longer gap between samples means that nobody was watching.
LONGEST_GAP_S = 10
# A job takes a moment to die of an allocation that failed, and the culprit may be gone by then.
BLAME_LASTS_S = 15
# Capped processes that share a GPU need a few seconds to find each other, and to give back their caches.
CAPS_SETTLE_S = 10
# TensorFlow and JAX have their contexts for a while before they report their caps.
REPORT_WITHIN_S = 10
MAX_UNCAPPED = 5
MAX_SHARED_FILES = 3
# A disk with less than this share free is filling, if one job's open files take more than is left.
NEARLY_FULL = 0.1


def watched_s(gap_s: float, configuration: Configuration) -> float:
    """How much of the time since the last sample the next one stands for."""
    return min(gap_s, LONGEST_GAP_S + configuration.settings.host.sample_every_s)


class Inspector:
    def __init__(self, attempts: Attempts, configuration: Configuration, samples: SampleFiles) -> None:
        self._attempts, self._configuration, self._samples = attempts, configuration, samples
        self._open_files = OpenFileScanner()
        self._outside: Outside = {}  # in the last sample, by which any new job was placed

    def inspect(
        self, attribution: Attribution, failing: Sequence[RunningAttempt], cuda_problems: Mapping[str, str]
    ) -> None:
        """`failing` had failed before the reading began. `cuda_problems` are by GPU UUID."""
        runs, now = self._attempts.all, time.monotonic()
        for run in runs:
            run.outside = self._outside if run.outside is None else run.outside
        found = {run.job.id: run.outside or {} for run in runs}
        self._outside = outside(attribution.cards)
        jobs_on = Counter(index for run in runs for index in run.job.attempt.gpus)
        peaks = {}
        for run in runs:
            run.shares = attribution.shares.get(run.job.id, {})
            run.renumbered = run.renumbered or _renumbered(run, attribution)
            # A paused job has its whole card back before it goes on, so its guests are never to blame.
            has_company = not run.control.pausing and any(jobs_on[index] > 1 for index in run.job.attempt.gpus)
            if has_company and not run.control.usage.shared:
                run.control = run.control.but(usage=run.control.usage.but(shared=True))
            run.ram.update(run.processes.members)
            peaks[run.job.id] = self._read_reports(run, now)
        self._check_open_files(runs)
        running = [run.as_running(self._configuration.settings.jobs.warm_after_s) for run in runs]
        idle_percent = self._configuration.settings.scheduling.idle_outsider_percent
        for run, job in zip(runs, running, strict=True):
            if culprit := crowded_by(job, attribution.cards, running, idle_percent, found[job.id]):
                run.crowded_at = now
            elif now - run.crowded_at < BLAME_LASTS_S:
                culprit = run.control.crowded_by
            self._meter(run, attribution, now, culprit, peaks[run.job.id])
        over = {overuse.job: overuse for overuse in overuses(attribution.cards, running, found)}
        for run in runs:
            since = run.overusing_since
            run.overusing_since = (since or now) if run.job.id in over else None
            # One sample can catch a process as it comes or goes.
            if since and run.job.id in over and not run.job.attempt.stop:
                overuse = over[run.job.id]
                if not run.capped.get(overuse.card) or now - since > CAPS_SETTLE_S:
                    self._evict(run, overuse)
        for run in failing:
            if self._attempts.is_running(run):
                self._attempts.tell(run, examined=True, gpu_fault=_gpu_fault(run, attribution, cuda_problems))

    def _check_open_files(self, runs: Sequence[RunningAttempt]) -> None:
        if not runs:
            return
        by_job = self._open_files.by_job
        writers = defaultdict[tuple[int, int], list[int]](list)
        for job_id, files in by_job.items():
            for key in files:
                writers[key].append(job_id)
        for run in runs:
            files, usage = by_job.get(run.job.id, {}), run.control.usage
            run.fills_disk = _fills_disk(files)
            shared = {file.path: job for key, file in files.items() for job in writers[key] if job != run.job.id}
            if shared := dict(islice((usage.shared_files | shared).items(), MAX_SHARED_FILES)):
                run.control = run.control.but(usage=usage.but(shared_files=shared))
        pids = {run.job.id: [process.id.pid for process in run.processes.members] for run in runs}
        self._open_files.update(pids, min(run.seconds for run in runs))

    def _read_reports(self, run: RunningAttempt, now: float) -> FrameworkPeak | None:
        """Notes which of the job's processes have a cap, and returns their frameworks' peak."""
        pids = {pid for share in run.shares.values() for pid in share.pids}
        reports = read_reports(run.launch.peaks_folder, run.job.account.uid, pids) if pids else None
        if reports is None:
            run.capped, run.cache_mib = {}, {}
            return None
        if run.launch.allowance_file:
            _note_growth(run, reports)
        if run.job.attempt.reserved_mib is not None:
            capped = {pid for pid, report in reports.items() if report.capped}
            own = {card: share for card, share in run.shares.items() if card in run.job.attempt.gpus}
            run.capped = {card: len(capped.intersection(share.pids)) for card, share in own.items()}
            self._note_uncapped(run, pids - capped, capped, now)
        return framework_peak(reports.values(), run.launch.context_mib)

    def _note_uncapped(self, run: RunningAttempt, pids: set[int], capped: set[int], now: float) -> None:
        earlier = {name for name, _ in run.uncapped.values()}
        run.uncapped = {pid: seen for pid, seen in run.uncapped.items() if pid not in capped}
        for process in run.processes.members:
            if process.id.pid in pids and len(run.uncapped) < MAX_UNCAPPED:
                run.uncapped.setdefault(process.id.pid, (printable(process.name), now))
        # The rest were found by an earlier daemon.
        names = {name for name in run.control.usage.uncapped if name not in earlier}
        names = {*names, *(name for name, _ in run.uncapped.values())}
        run.control = run.control.but(usage=run.control.usage.but(uncapped=tuple(sorted(names))[:MAX_UNCAPPED]))
        certain = any(now - since > REPORT_WITHIN_S for _, since in run.uncapped.values())
        if certain and not run.control.uncapped and run.understands("uncapped"):
            self._attempts.tell(run, uncapped=True)

    def _meter(
        self, run: RunningAttempt, attribution: Attribution, now: float, culprit: str | None, peak: FrameworkPeak | None
    ) -> None:
        # The wait for a worker, and for its word of the end, is the queue's time and not the job's idleness.
        there = (run.had_members and run.processes.members) or any(share.mib for share in run.shares.values())
        seconds = watched_s(now - run.sampled_at, self._configuration) if there else 0
        run.sampled_at, run.had_members = now, bool(run.processes.members)
        cpu_s = sum(process.cpu_s for process in run.processes.members)
        working_s = 0 if run.paused else seconds
        usage = add_sample(run.control.usage, run.job.attempt.gpus, run.shares, working_s, run.ram.mib, cpu_s, peak)
        every_s = self._configuration.settings.host.sample_every_s
        own = [run.shares.get(index) for index in run.job.attempt.gpus]
        if own and all(share and (share.mib is not None or not share.pids) for share in own):
            usage = usage.with_reading(run.job.attempt.seconds(time.time()), every_s)
        busy = [pid for share in run.shares.values() if _is_busy(share) for pid in share.pids]
        self._attempts.save(
            run,
            usage=usage,
            reserved_mib=run.job.attempt.reserved_mib,
            crowded_by=culprit,
            busy_on_gpu=tuple(busy[:MAX_ROOTS]),
        )
        long_idle = usage.idle_s >= self._configuration.settings.jobs.idle_after_s
        if long_idle and "idle" in run.job.command.notify and not run.control.idle:
            self._attempts.tell(run, idle=True)
        at = time.time()
        rows = [
            Sample(
                at,
                min(seconds, every_s + LATE_S),
                gpu.index,
                share.mib,
                gpu.used_mib,
                gpu.total_mib,
                share.util,
                gpu.util,
                gpu.memory_util,
            )
            for gpu in attribution.reading.gpus
            if (share := run.shares.get(gpu.index))
        ]
        if rows and there:
            self._samples.append(run.job.id, rows)

    def _evict(self, run: RunningAttempt, overuse: Overuse) -> None:
        job, reason = run.job, Reason.OVER_RESERVATION
        held = f"held {format_size(overuse.used_mib)} of GPU {overuse.card}"
        if overuse.reserved_mib:
            size = format_size(overuse.reserved_mib)
            held += f" against {size} {'estimated' if job.resources.auto_mem else 'reserved'}"
            advice = remedy(job.with_attempt(job.attempt.but(usage=run.control.usage)))
        elif run.renumbered and run.understands(Reason.GPU_FAULT):
            reason, advice = Reason.GPU_FAULT, run.renumbered
        else:
            held += ", which it was not given"
            advice = "use only the GPUs in CUDA_VISIBLE_DEVICES"
        victims = ", ".join(map(str, overuse.victims))
        message = f"{held}, and job {victims} needed that room: {advice}"
        self._attempts.stop(run, Stop(reason=reason, message=message))
        for victim in overuse.victims:
            note = f"{job.account.name}'s job {job.id} {held}, and was stopped to leave this job its room"
            self._attempts.note(self._attempts.by_job[victim], note)


def _note_growth(run: RunningAttempt, reports: Mapping[int, Report]) -> None:
    pids = {pid for share in run.shares.values() for pid in share.pids}
    following = {pid for pid, report in reports.items() if report.allowance}
    run.follows_allowance = following == pids
    # A process that is ending no longer reports an allowance, so one that ever did settles it.
    run.fixed_cap = not following and run.fixed_cap is not False
    run.cache_mib = {
        index: sum(report.cache.get(uuid, 0) for report in reports.values()) // MIB
        for index, uuid in zip(run.job.attempt.gpus, run.launch.uuids, strict=True)
    }


def _fills_disk(files: OpenFiles) -> str | None:
    taken = Counter[int]()
    for file in files.values():
        taken[file.device] += file.bytes
        if taken[file.device] > max(file.free_bytes, MIB) and file.free_bytes < NEARLY_FULL * file.disk_bytes:
            sizes = format_size(taken[file.device] / MIB), format_size(file.free_bytes / MIB)
            return f"is writing {sizes[0]} to {printable(file.mount)}, which has {sizes[1]} left"
    return None


def _is_busy(share: Share) -> bool:
    return bool(share.util if share.util is not None else (share.load or 0) >= 1)


def _gpu_fault(run: RunningAttempt, attribution: Attribution, cuda_problems: Mapping[str, str]) -> str | None:
    reading = attribution.reading
    if reading in (SILENT, BROKEN):
        return None  # the sampler may just have been killed, and a restart can overwrite the job's results
    if reading.problem:
        # A job that had the driver open carries on through an upgrade, so its failure is its own.
        return None if run.control.usage.peak_mem_mib else reading.problem
    own = [card for card in attribution.cards if card.index in run.job.attempt.gpus]
    for card in own:
        if card.unavailable:
            return f"GPU {card.index} failed under it: {card.unavailable}"
    if run.control.usage.peak_mem_mib:
        return None  # CUDA did start for it
    return next((cuda_problems[card.uuid] for card in own if card.uuid in cuda_problems), run.renumbered)


def _renumbered(run: RunningAttempt, attribution: Attribution) -> str | None:
    names = dict(zip(run.job.attempt.gpus, run.launch.cuda_names, strict=False))
    for card in attribution.cards:
        if card.cuda_name and names.get(card.index) not in (None, card.cuda_name, card.uuid):
            return f"GPU {card.index} changed its number in CUDA, since another GPU came or went"
    return None
