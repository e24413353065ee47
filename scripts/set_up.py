"""Creates the environment for scripts/run: Python packages, MPI, and an OpenCL runtime that works.

Usage: python3 scripts/set_up.py ENVIRONMENT EXTRA
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT, EXTRA = Path(sys.argv[1]).absolute(), sys.argv[2]
PYTHON = ENVIRONMENT / "bin" / "python"
POCL = ENVIRONMENT / "pocl"

# The pocl wheel on PyPI lists a device but cannot compile for recent processors, so PoCL comes from conda-forge.
INSTALL_POCL = """
import asyncio, sys
from rattler import VirtualPackage, install, solve

async def main():
    specs = ["pocl-cpu>=7", "pocl-cpu-minimal>=7"]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, sys.argv[1], show_progress=False)

asyncio.run(main())
"""


def succeeds(*command: str | Path, quiet: bool = False, **variables: str) -> bool:
    return subprocess.run(command, capture_output=quiet, env=os.environ | variables).returncode == 0


def pip_install(*arguments: str) -> bool:
    return succeeds(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)


def apt_install(package: str) -> bool:
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if not all(map(shutil.which, ["apt-get", *sudo[:1]])):
        return False
    succeeds(*sudo, "apt-get", "update", quiet=True)
    return succeeds(
        *sudo,
        "apt-get",
        "install",
        "-y",
        "--no-install-recommends",
        package,
        quiet=True,
        DEBIAN_FRONTEND="noninteractive",
    )


def opencl_works(kind: str = "opencl:cpu") -> bool:
    local = {"OCL_ICD_VENDORS": str(POCL / "etc/OpenCL/vendors")} if POCL.exists() else {}
    return succeeds(PYTHON, "-m", "dfa.doctor", "--only", kind, quiet=True, **local)


def shut_out_crashing_drivers() -> None:
    """scripts/run links the system's drivers in beside PoCL, unless an empty file holds a link's place."""
    for driver in Path(os.environ.get("OPENCL_VENDOR_PATH", "/etc/OpenCL/vendors")).glob("*.icd"):
        link = POCL / "etc/OpenCL/vendors" / f"system-{driver.name}"
        link.symlink_to(driver)
        if "pocl" in driver.name or not opencl_works():
            link.unlink()
            link.touch()


def provide_opencl() -> None:
    """Even beside a GPU, since short runs are faster on the CPU."""
    if opencl_works():
        return
    print("No working OpenCL runtime for the CPU: installing PoCL")
    shutil.rmtree(POCL, ignore_errors=True)
    if pip_install("py-rattler"):
        succeeds(PYTHON, "-c", INSTALL_POCL, POCL, quiet=True)
        if opencl_works():
            shut_out_crashing_drivers()
            return
    shutil.rmtree(POCL, ignore_errors=True)
    apt_install("pocl-opencl-icd")
    if not opencl_works("opencl"):
        sys.exit(
            "error: could not install PoCL from conda-forge or with apt. Install it with your package manager, "
            "then run this again"
        )


def main() -> None:
    print(f"Setting up {ENVIRONMENT} ({EXTRA}). This happens once.", flush=True)
    ENVIRONMENT.mkdir(parents=True, exist_ok=True)
    with (ENVIRONMENT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        create = sys.executable, "-m", "venv", ENVIRONMENT
        usable = (ENVIRONMENT / "bin" / "pip").exists() and PYTHON.exists()
        # Debian keeps a part of the standard library that venv needs in a package of its own.
        if not (usable or succeeds(*create, quiet=True) or (apt_install("python3-venv") and succeeds(*create))):
            sys.exit("error: `python3 -m venv` fails. On Debian and Ubuntu, install python3-venv")
        if not pip_install("--editable", f"{ROOT}[{EXTRA}]"):
            sys.exit("error: pip could not install the project's requirements")
        succeeds(PYTHON, "-m", "compileall", "-q", ROOT / "dfa")  # or every rank would compile the source at each start
        provide_opencl()


main()
