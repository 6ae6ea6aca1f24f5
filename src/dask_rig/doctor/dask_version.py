"""Whether dask-rig's patches fit the installed Dask."""

from collections.abc import Iterator

from dask_rig._upstream import patches
from dask_rig.doctor.findings import Finding, ok, problem, warning

CHECK = "Dask"


def check_patches() -> Iterator[Finding]:
    rows = patches.table().values()
    failed = [(patch, cause) for patch in rows if (cause := patches.failure_of(patch))]
    for patch, cause in failed:
        text, fix = patches.describe(patch, cause), patches.install_tested_versions()
        if patch.purpose == "correctness":
            yield problem(CHECK, text, fix)
        else:
            yield warning(CHECK, f"{text}; it is for {patch.purpose}, and is switched off", fix)
    if not failed:
        yield ok(CHECK, f"all {len(rows)} patches fit {patches.installed_versions()}")
