"""The MPI launcher: what it says about this job, read before any library loads, and how to call it."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from dfa.basics import machine

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_HOST_SIZES = ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
"""MPICH's `mpiexec -pmi-port` and Cray's PALS give only the ranks on this host."""
_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID", "PALS_RANKID", "PMIX_RANK", "SLURM_PROCID")
_UNSIZED = ("PMI_PORT", "PALS_RANKID")
"""With one of these only MPI knows the job's size, whatever a Slurm step around it says."""
_OF_MPIEXEC = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID")
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun")
_OUTPUT_OPTION = re.compile(r"--?(l|.*out.*|prepend.*|xml)")


def _first(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)


def _any_set(names: tuple[str, ...]) -> bool:
    return any(name in os.environ for name in names)


def launched_ranks() -> int:
    """At least this many."""
    if _in_interactive_shell():
        return 1
    return _first(("PMI_SIZE", *_HOST_SIZES) if _any_set(_UNSIZED) else _SIZES, 1)


def launched_rank() -> int:
    return _first(_RANKS, 0)


def under_launcher() -> bool:
    if _in_interactive_shell():
        return False
    unsized = _any_set(_UNSIZED) or ("PMIX_RANK" in os.environ and not _any_set(_SIZES))
    return unsized or launched_ranks() > 1


def _in_interactive_shell() -> bool:
    """`srun -n 4 --pty bash` leaves a job's variables in the shell, but a command typed there runs alone."""
    if "SLURM_PTY_PORT" not in os.environ or _any_set(_OF_MPIEXEC) or _first(("SLURM_PROCID",), 0):
        return False
    task = _first(("SLURM_TASK_PID",), 0)
    if task == os.getpid():
        return False
    # An srun within that shell inherits the port, but its tasks have no terminal.
    terminal = Path(f"/proc/{task}/fd/0")
    return not terminal.exists() or str(terminal.resolve()).startswith("/dev/pts/")


def prepare_libraries() -> None:
    """No rank starts a BLAS thread pool, a one-host job stays off the network, and crowded ranks do not spin."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the NumPy device raises it to its own share
    if "PMI_SIZE" in os.environ and os.environ.get("MPI_LOCALNRANKS") == os.environ["PMI_SIZE"]:
        os.environ.setdefault("UCX_TLS", "self,sm")
    if _any_set(_HOST_SIZES) and _first(_HOST_SIZES, 1) > _launchers_cores():
        # MPICH would spin through its time slices while the ranks that it waits for have no core.
        os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
        os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "16")


def _launchers_cores() -> float:
    """A rank may be bound to fewer cores than the job has. Its parent, the launcher's agent on this host, is not."""
    with suppress(OSError, AttributeError):
        return min(len(os.sched_getaffinity(os.getppid())), machine.core_quota())
    return os.cpu_count() or 1


def write_past_launcher() -> None:
    """Sends this rank's output straight into the pipe that mpiexec would pass it on to.

    When a reader such as `head` leaves, mpiexec dies of its next write and kills the job. A rank can carry on.
    """
    import psutil

    with suppress(OSError, psutil.Error):
        launcher = psutil.Process(os.getppid())
        if launcher.name() == "hydra_pmi_proxy":
            launcher = psutil.Process(launcher.ppid())
        words, pipe = launcher.cmdline(), f"/proc/{launcher.pid}/fd/1"
        own_words = words[: len(words) - len(sys.argv) + 1]
        if not launcher.name().startswith(_LAUNCHERS) or any(map(_OUTPUT_OPTION.fullmatch, own_words)):
            return
        if os.readlink(pipe).startswith("pipe:") and not Path("/proc/self/fd/1").is_file():
            os.dup(1)  # the launcher takes a closed stream for a rank that has ended
            os.dup2(os.open(pipe, os.O_WRONLY), 1)


def launch(ranks: int, template: str | None = None) -> list[str]:
    """The words that start a job. `template` is a command line with {ranks} in it."""
    if template:
        return [word.replace("{ranks}", str(ranks)) for word in shlex.split(template)]
    # Open MPI refuses more ranks than cores, and pins each rank to one, unless told otherwise.
    os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
    os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec") or "mpiexec"
    return [mpiexec, "-n", str(ranks)]
