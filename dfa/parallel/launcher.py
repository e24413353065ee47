"""The MPI launcher: what it says about this job, read before any library loads, and how to call it."""

import os
import shlex
import shutil
import sys
from pathlib import Path

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")


def _first(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)


def launched_ranks() -> int:
    return _first(_SIZES, 1)


def launched_rank() -> int:
    return _first(_RANKS, 0)


def under_launcher() -> bool:
    return launched_ranks() > 1 or ("PMIX_RANK" in os.environ and not any(name in os.environ for name in _SIZES))


def prepare_libraries() -> None:
    """Keeps each rank from starting a BLAS thread pool, and a one-host job from listening on the network."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the NumPy device raises it to its own share
    if os.environ.get("MPI_LOCALNRANKS") == str(launched_ranks()):
        os.environ.setdefault("UCX_TLS", "self,sm")


def launch(ranks: int, template: str | None = None) -> list[str]:
    """The words that start a job. `template` is a command line with {ranks} in it."""
    if template:
        return [word.replace("{ranks}", str(ranks)) for word in shlex.split(template)]
    # Open MPI refuses more ranks than cores, and pins each rank to one, unless told otherwise.
    os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
    os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec") or "mpiexec"
    return [mpiexec, "-n", str(ranks)]
