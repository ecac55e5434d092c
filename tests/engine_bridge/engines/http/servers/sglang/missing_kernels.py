"""A stand-in for SGLang's package of compiled kernels, which scripts/build-sglang installs.

Every name and submodule imports, and raises when it is called, so it can give no wrong result.
"""

import sys
from importlib.machinery import ModuleSpec


def _kernel(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel's {name} is not in the test environment")

    return missing


class _Submodules:
    def find_spec(self, name, path, target=None):
        # SGLang uses scalar_type as it imports, and has a fallback for when that is absent.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _kernel


__getattr__ = _kernel
sys.meta_path.append(_Submodules())
