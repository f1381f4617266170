"""Imports redis and RQ without the parts that gpuq seldom or never uses. It works only if it is imported before them.

Those parts take about 4 MiB in the daemon, and more in the workers. They still load if something does use them.
"""

import sys
from importlib import import_module

# By importer, the modules that it may import lazily.
_SELDOM_USED = {
    "redis": ("redis.asyncio", "redis.cluster", "redis.sentinel", "redis.keyspace_notifications"),
    "rq": ("urllib.request",),
}


def _is_seldom_used(importer: str | None, name: str, names: tuple[str, ...] | None) -> bool:
    seldom_used = _SELDOM_USED.get((importer or "").partition(".")[0], ())
    return all(f"{name}.{part}".startswith(seldom_used) for part in names or ("",))


def _import() -> None:
    # The filter would also undo the standard library's own lazy imports, so the modules that have some go first.
    for name in ("asyncio", "dataclasses"):
        import_module(name)
    mode, own_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(_is_seldom_used)
    sys.set_lazy_imports("all")
    try:
        import_module("rq")
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(own_filter)


_import()
