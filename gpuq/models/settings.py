"""Every key of config.toml, with its default and its meaning."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from gpuq.errors import Refused
from gpuq.models.base import Record
from gpuq.units import parse_duration, parse_size


def _typed_like_an_option(parse: Callable[[str, str], float]) -> BeforeValidator:
    def validate(value: object) -> float:
        try:
            return parse(str(value), "the value")
        except Refused as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


_IN_ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())
Size = Annotated[int, _typed_like_an_option(parse_size)]
Duration = Annotated[float, _typed_like_an_option(parse_duration)]
Percent = Annotated[int, Field(ge=0, le=100)]
Count = Annotated[int, Field(ge=1)]


class Section(Record):
    model_config = ConfigDict(validate_by_name=False, serialize_by_alias=False)


class Quota(Section):
    gpus: Count | None = Field(default=None, description="GPUs that one person's jobs may be on at once.")
    longest_s: Duration | None = Field(default=None, alias="longest", description="The longest time limit.")


class Scheduling(Section):
    busy_percent: Percent = Field(default=90, description="A GPU busier than this is used only if no other fits.")
    idle_outsider_percent: Percent = Field(
        default=10,
        description="Idle outside processes holding less of a card than this let whole-GPU jobs start.",
    )
    default_mem: Annotated[Literal["whole", "auto"], _IN_ANY_CASE] = Field(
        default="whole", description="What a job with no --mem gets."
    )
    default_time_s: Duration | None = Field(
        default=None,
        alias="default_time",
        examples=["3d"],
        description="The time limit of a job with no --time.",
    )
    half_life_s: Duration = Field(
        default=86400,
        alias="half_life",
        description="Past use counts half as much in fair share after this long.",
    )
    short_s: Duration = Field(
        default=3600,
        alias="short",
        description="A job that takes at most this long may have longer ones paused for it.",
    )
    pause_percent: Percent = Field(
        default=25,
        description="A job is paused for at most `short` plus this much of the time that it has run; 0 for never.",
    )
    preemptible_percent: Percent = Field(
        default=25, description="How much of a --preemptible job's use counts in fair share."
    )
    booking_gpu_hours: Annotated[int, Field(ge=0)] = Field(
        default=48, description="The most that one person's bookings may add up to, those of the past week included."
    )
    cpu_jobs: Count | None = Field(
        default=None,
        examples=[8],
        description="Jobs with --gpus 0 that may run at once; by default, one a core.",
    )
    user_quotas: dict[str, Quota] = Field(
        default_factory=dict,
        examples=[{"*": {"gpus": 2, "longest": "7d"}}],
        description='Quotas by user name; "*" is for anyone with no quota by name or by group.',
    )
    group_quotas: dict[str, Quota] = Field(
        default_factory=dict,
        examples=[{"students": {"gpus": 1, "longest": "2d"}}],
        description="Quotas for each member of a Unix group. The most generous of a person's groups holds.",
    )


class Jobs(Section):
    grace_s: Duration = Field(default=30, alias="grace", description="Time from SIGTERM to SIGKILL.")
    max_grace_s: Duration = Field(default=600, alias="max_grace", description="The most that --grace may ask for.")
    max_pause_s: Duration = Field(
        default=12 * 3600, alias="max_pause", description="A job goes on after this long of its owner's `gpuq pause`."
    )
    max_no_pause_s: Duration | None = Field(
        default=None,
        alias="max_no_pause",
        examples=["4h"],
        description="The longest time limit of a job with --no-pause.",
    )
    log_limit_mib: Size = Field(
        default=1024, alias="log_limit", description="A log that grows past this loses its middle."
    )
    start_patience_s: Duration = Field(
        default=86400,
        alias="start_patience",
        description="How long a job waits for a folder, program or log that is out of reach.",
    )
    context_mib: Size = Field(
        default=500,
        alias="context",
        description="The part of --mem left to the CUDA context until a program's own has been measured.",
    )
    idle_after_s: Duration = Field(
        default=900, alias="idle_after", description="A job that leaves its GPUs idle this long is flagged."
    )
    warm_after_s: Duration = Field(
        default=120,
        alias="warm_after",
        description="A long --mem auto job keeps all of its room until it has been busy this long without growing.",
    )


class History(Section):
    keep_s: Duration = Field(default=365 * 86400, alias="keep", description="How long ended jobs are kept.")
    keep_jobs: Count = Field(default=100_000, description="The most ended jobs that are kept.")
    keep_mib: Size = Field(default=512, alias="keep_size", description="The most that their records may take.")
    keep_environments_s: Duration = Field(
        default=7 * 86400,
        alias="keep_environments",
        description="An environment outlives its last job by this long.",
    )


class Limits(Section):
    request_mib: Size = Field(default=16, alias="request", description="The largest request.")
    connections: Count = Field(default=200, description="Open connections for each user.")
    requests_a_second: Count = Field(default=500, description="A user's requests past this rate wait their turn.")
    queued_jobs: Count = Field(default=200_000, description="Waiting jobs for each user.")
    queued_mib: Size = Field(
        default=256,
        alias="queued",
        description="Commands and environments of one user's waiting jobs, together.",
    )
    free_disk_mib: Size = Field(
        default=64, alias="free_disk", description="Submits are refused with less disk space left than this."
    )


class Host(Section):
    admin_group: str | None = Field(
        default=None, examples=["sudo"], description="Members may see and change every job, and drain GPUs."
    )
    sample_every_s: Duration = Field(
        default=1,
        alias="sample_every",
        description="Time between readings of the GPUs while jobs run or wait.",
    )
    driver_timeout_s: Duration = Field(
        default=10,
        alias="driver_timeout",
        description="A driver that is silent for this long counts as hung. It gets six times as long to open.",
    )
    gpu_memory_mib: Size | None = Field(
        default=None,
        alias="gpu_memory",
        examples=["96G"],
        description="The size of GPUs whose driver gives none. Without it, each runs one job at a time.",
    )
    shared_folder: str = Field(
        default="/tmp/gpuq-reservations",
        description='Where the daemons of one machine show each other their reservations; "" for nowhere.',
    )


class Hosts(Section):
    """For a lab with several machines."""

    redis: str | None = Field(default=None, description="The shared Redis, as a rediss:// address.")
    password_file: str | None = Field(default=None, description="Its password. Root must own it, with mode 600.")
    ca_file: str | None = Field(default=None, description="Checks its certificate, in place of the system's list.")
    name: str | None = Field(default=None, description="This host's name; by default, its short host name.")
    default: Annotated[Literal["here", "any"], _IN_ANY_CASE] = Field(
        default="here", description='"any" lets jobs with no --host run anywhere.'
    )
    first_uid: Count = Field(default=1000, description="No other host's job runs here under a lower uid.")


class Settings(Section):
    scheduling: Scheduling = Field(default_factory=Scheduling)
    jobs: Jobs = Field(default_factory=Jobs)
    history: History = Field(default_factory=History)
    limits: Limits = Field(default_factory=Limits)
    host: Host = Field(default_factory=Host)
    hosts: Hosts = Field(default_factory=Hosts)
