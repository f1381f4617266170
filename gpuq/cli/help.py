"""Takes Python's type names and ranges out of --help. typer has no setting for either."""

from typer.core import TyperArgument, TyperOption


def tidy() -> None:
    for kind in (TyperArgument, TyperOption):
        kind._get_constraint_help = lambda _: []  # type: ignore[method-assign, assignment]
        kind.display_type = lambda *_, **__: ""  # type: ignore[method-assign]
    TyperArgument._usage_display_name = lambda self: self.display_name_raw  # type: ignore[method-assign]
