"""Whether this host has the packages that some options need."""

import importlib.util

from dask_rig.errors import OptionError
from dask_rig.options import DECLARATIONS, Options

_INSTALL = {
    "rmm": "rmm-cu13 (or -cu12)",
    "cudf": "cudf-cu13 (or -cu12)",
    "cupy": "cupy-cuda13x (or cuda12x)",
    "distributed_ucxx": "distributed-ucxx-cu13 (or -cu12)",
}


def refuse_missing_packages(options: Options, has_gpu: bool) -> None:
    needs = {"protocol='ucx'": "distributed_ucxx"} if options.uses_ucx else {}
    for name, declaration in DECLARATIONS.items() if has_gpu else ():
        if declaration.needs and getattr(options, name):
            needs[name] = declaration.needs
    for library in (options.rmm_allocator_external_lib_list or ()) if has_gpu else ():
        needs[f"RMM for {library}"] = library
    for setting, module in needs.items():
        if importlib.util.find_spec(module) is None:
            raise OptionError(
                f"{setting} needs {module}, which is not installed; install "
                f"{_INSTALL.get(module, module)}, or drop the option"
            )
