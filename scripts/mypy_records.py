"""A mypy plugin: `record.but(...)` takes the record's own fields, with their types, and nothing else."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT, TypeInfo, Var
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import FunctionLike, Instance, get_proper_type

RECORD = "gpuq.models.base.Record"


def _with_fields(context: MethodSigContext) -> FunctionLike:
    record = get_proper_type(context.type)
    if not isinstance(record, Instance) or not record.type.has_base(RECORD):
        return context.default_signature
    classes: list[TypeInfo] = [base for base in reversed(record.type.mro) if base.has_base(RECORD)]
    fields = {
        name: symbol.node.type
        for base in classes
        for name, symbol in base.names.items()
        if isinstance(symbol.node, Var) and symbol.node.type and not symbol.plugin_generated and name != "model_config"
    }
    return context.default_signature.copy_modified(
        arg_names=list(fields), arg_types=list(fields.values()), arg_kinds=[ARG_NAMED_OPT] * len(fields)
    )


class RecordsPlugin(Plugin):
    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], FunctionLike] | None:
        return _with_fields if fullname.endswith(".but") else None


def plugin(version: str) -> type[Plugin]:
    return RecordsPlugin
