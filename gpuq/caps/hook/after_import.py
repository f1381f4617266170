"""Patches a framework's module as soon as the job itself has imported it."""

import sys
from typing import Any

# The module, then the file of the hook and the function in it that is given that module.
PATCHES = (
    ("torch", "cap_pytorch", "patch"),
    ("torch", "safe_points", "patch_pytorch"),
    ("transformers.generation.utils", "safe_points", "patch_generate"),
    ("tensorflow.python.eager.context", "cap_tensorflow", "patch_context"),
    ("tensorflow.python.client.session", "cap_tensorflow", "patch_session"),
    ("tensorflow.python.client.device_lib", "cap_tensorflow", "patch_device_lib"),
    ("jaxlib.xla_client", "cap_jax", "patch_options"),
    ("jax._src.xla_bridge", "cap_jax", "patch_backends"),
    ("cupy", "cap_cupy", "patch"),
    ("torch.distributed.run", "own_port", "patch_torchrun"),
    ("deepspeed.constants", "own_port", "patch_deepspeed"),
    ("hydra._internal.config_repository", "own_folder", "patch_hydra"),
    ("torch.utils.tensorboard.writer", "own_folder", "patch_summary_writer"),
    ("lightning.fabric.loggers.csv_logs", "own_folder", "patch_lightning"),
    ("lightning.fabric.loggers.tensorboard", "own_folder", "patch_lightning"),
    ("lightning.pytorch.loggers.tensorboard", "own_folder", "patch_lightning"),
    ("lightning_fabric.loggers.csv_logs", "own_folder", "patch_lightning"),
    ("lightning_fabric.loggers.tensorboard", "own_folder", "patch_lightning"),
    ("pytorch_lightning.loggers.tensorboard", "own_folder", "patch_lightning"),
)
_MODULES = {row[0] for row in PATCHES}

_being_found: "set[str]" = set()


def find_spec(name: str, path: Any, target: Any, call: Any) -> Any:
    """Returns the spec that the other finders give, with a loader that patches the module once it has run."""
    # The loop below calls this finder again, as does any other hook that searches sys.meta_path.
    if name not in _MODULES or name in _being_found:
        return None
    _being_found.add(name)
    # The check is made once, so it waits for a module that uses the GPU.
    if any(row[0] == name and row[1] != "own_folder" for row in PATCHES):
        call("card_guard", "follow_renumbering")
    try:
        for finder in list(sys.meta_path):
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                _extend(spec.loader, name, lambda module: _patch(name, module, call))
                return spec
        return None
    finally:
        _being_found.remove(name)


def cap_imported(call: Any) -> None:
    """Patches the modules that were imported before the hook was installed."""
    for name, file, function in PATCHES:
        if name in sys.modules:
            call(file, function, sys.modules[name])


def _patch(name: str, module: Any, call: Any) -> None:
    for patched, file, function in PATCHES:
        if patched == name:
            call(file, function, module)


def _extend(loader: Any, name: str, then: Any) -> None:
    execute = loader.exec_module

    def execute_then(module: Any) -> None:
        if module.__name__ != name:  # one loader serves a whole zip file
            execute(module)
            return
        loader.exec_module = execute
        execute(module)
        then(module)

    loader.exec_module = execute_then
