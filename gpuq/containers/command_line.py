"""Takes a docker or podman command line apart, and puts it together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The options that take no value. Any other takes one, so these tell where the options end.
_GLOBAL_SWITCHES = "-D -r -v -h --debug --tls --tlsverify --version --help --remote --syslog --noout --transient-store"
_SWITCHES = (
    "-d -i -t -P -q --detach --interactive --tty --publish-all --quiet --disable-content-trust --help --init "
    "--no-healthcheck --oom-kill-disable --privileged --read-only --rm --sig-proxy --use-api-socket "
    # Podman's own
    "--env-host --http-proxy --no-hostname --no-hosts --passwd --read-only-tmpfs --replace --rmi --rootfs "
    "--tls-verify --unsetenv-all --latest --no-session"
)
_SWITCHES_OF_START = "-a -i -l --attach --interactive --all --latest --sig-proxy --help"
_LONG_NAMES = {"-d": "--detach", "-i": "--interactive", "-t": "--tty", "-e": "--env", "-u": "--user", "-a": "--attach"}
_LONG_NAMES |= {"-m": "--memory", "-v": "--volume", "-H": "--host"}

Option = tuple[str, str | None]  # a switch has no value, unless it was written like --tty=false


@dataclass
class CommandLine:
    before: list[str]  # the engine's own options, as typed
    verb: str  # such as run
    options: list[Option]
    operands: list[str]  # for run, the image and its command
    host: str | None = None  # from -H

    @classmethod
    def parse(cls, words: Sequence[str]) -> CommandLine:
        """`words` are those after the engine's name."""
        own, rest = split_options(words, _GLOBAL_SWITCHES)
        before = list(words[: len(words) - len(rest)])
        verb, *rest = rest[rest[:1] == ["container"] :] or [""]
        names = {} if verb == "restart" else _LONG_NAMES  # its -t is a timeout
        switches = {"start": _SWITCHES_OF_START, "restart": "--help"}.get(verb, _SWITCHES)
        return cls(before, verb, *split_options(rest, switches, names), host=dict(own).get("--host"))

    @property
    def words(self) -> list[str]:
        options = (name if value is None else f"{name}={value}" for name, value in self.options)
        return [*self.before, self.verb, *options, *self.operands]

    def values(self, name: str) -> list[str]:
        return [value for each, value in self.options if each == name and value is not None]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def is_on(self, name: str) -> bool:
        given = [value for each, value in self.options if each == name]
        return bool(given) and (given[-1] or "true").lower() in ("true", "t", "1")

    def drop(self, name: str, starting: str = "") -> list[str]:
        """Takes out each use of the option whose value starts so, and returns those values."""
        dropped = [(each, value) for each, value in self.options if each == name and (value or "").startswith(starting)]
        self.options = [option for option in self.options if option not in dropped]
        return [value or "" for _, value in dropped]

    def add(self, name: str, *values: str) -> None:
        self.options += [(name, value) for value in values]


def split_options(
    words: Sequence[str], switches: str, long_names: Mapping[str, str] = _LONG_NAMES
) -> tuple[list[Option], list[str]]:
    """The leading options, read as Go's pflag does, and the words after them."""
    options: list[Option] = []
    rest, takes_none = list(words), switches.split()
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            has_value = bool(equals)
        else:
            name, value = word[:2], word[2:]
            if name in takes_none and value and not value.startswith("="):
                rest.insert(0, f"-{value}")
                value = ""
            has_value, value = bool(value), value.removeprefix("=")
        if not has_value and name not in takes_none and rest:
            has_value, value = True, rest.pop(0)
        options.append((long_names.get(name, name), value if has_value else None))
    return options, rest
