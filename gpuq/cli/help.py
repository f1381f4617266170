"""Lays out --help. typer's own layout shows Python's type names and ranges, and has no setting to hide them."""

import inspect
from collections import defaultdict
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)


def _write_help(command: Command | Group, context: Any, formatter: Any) -> None:
    usage = ["[OPTIONS]"]
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], "Options": []})
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperArgument) and not parameter.hidden:
            usage.append(parameter.metavar or str(parameter.name).upper())
            sections["Arguments"].append((usage[-1], parameter.help or ""))
        elif isinstance(parameter, TyperOption) and not parameter.hidden:
            sections[_heading(parameter, "Options")].append(_option_row(parameter))
    if isinstance(command, Group):
        usage.append("COMMAND ...")
        for name, member in command.commands.items():
            if not member.hidden:
                sections[_heading(member, "Commands")].append((name, (member.help or "").partition("\n")[0]))

    formatter.write_usage(context.command_path, " ".join(usage))
    formatter.write_paragraph()
    with formatter.indentation():
        # Line by line, so that each example keeps a line of its own.
        for line in inspect.cleandoc(command.help or "").replace("\b\n", "").splitlines():
            formatter.write_text(line) if line else formatter.write_paragraph()
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)


def _heading(subject: object, default: str) -> str:
    panel = getattr(subject, "rich_help_panel", None)
    return panel if isinstance(panel, str) else default


def _option_row(option: TyperOption) -> tuple[str, str]:
    names = ", ".join(sorted([*option.opts, *option.secondary_opts], key=len))
    default = f" [default: {option.default}]" if option.default and option.show_default else ""
    return f"{names} {option.metavar or ''}".rstrip(), f"{option.help or ''}{default}"
