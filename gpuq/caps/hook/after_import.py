"""Patches a framework's module as soon as the job itself has imported it."""

import sys
from typing import Any

PATCHES = {
    "torch": ("cap_pytorch", "patch"),
    "tensorflow.python.eager.context": ("cap_tensorflow", "patch_context"),
    "tensorflow.python.client.session": ("cap_tensorflow", "patch_session"),
    "tensorflow.python.client.device_lib": ("cap_tensorflow", "patch_device_lib"),
    "jaxlib.xla_client": ("cap_jax", "patch_options"),
    "jax._src.xla_bridge": ("cap_jax", "patch_backends"),
    "cupy": ("cap_cupy", "patch"),
    "torch.distributed.run": ("own_port", "patch_torchrun"),
    "deepspeed.constants": ("own_port", "patch_deepspeed"),
    "hydra._internal.config_repository": ("own_folder", "patch_hydra"),
    "torch.utils.tensorboard.writer": ("own_folder", "patch_summary_writer"),
    "lightning.fabric.loggers.csv_logs": ("own_folder", "patch_lightning"),
    "lightning.fabric.loggers.tensorboard": ("own_folder", "patch_lightning"),
    "lightning.pytorch.loggers.tensorboard": ("own_folder", "patch_lightning"),
    "lightning_fabric.loggers.csv_logs": ("own_folder", "patch_lightning"),
    "lightning_fabric.loggers.tensorboard": ("own_folder", "patch_lightning"),
    "pytorch_lightning.loggers.tensorboard": ("own_folder", "patch_lightning"),
}

_being_found: "set[str]" = set()


def find_spec(name: str, path: Any, target: Any, call: Any) -> Any:
    """Returns the spec that the other finders give, with a loader that patches the module once it has run."""
    # The loop below calls this finder again, as does any other hook that searches sys.meta_path.
    if name not in PATCHES or name in _being_found:
        return None
    _being_found.add(name)
    if PATCHES[name][0] != "own_folder":  # the check is made once, so it waits for a module that uses the GPU
        call("card_guard", "follow_renumbering")
    try:
        for finder in list(sys.meta_path):
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                _extend(spec.loader, name, lambda module: call(*PATCHES[name], module))
                return spec
        return None
    finally:
        _being_found.remove(name)


def cap_imported(call: Any) -> None:
    """Patches the modules that were imported before the hook was installed."""
    for name, patch in PATCHES.items():
        if name in sys.modules:
            call(*patch, sys.modules[name])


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
