"""The other trainers. Each runs in a process of its own, which does not import Headway."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
# glibc then keeps freed memory, in huge pages, instead of faulting it in again at every step.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# oneDNN builds a kernel for each shape, and keeps 1,024. Experts' products have several thousand shapes.
TUNED_ENVIRONMENT = TUNED_MALLOC | {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": str(2**16)}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class PeerFailed(Exception):
    pass


def peer_python(name: str = "peers", least_minor: int = 11) -> Path:
    """A Python with the packages of `benchmarks/NAME.txt`: this one, or else that of `.venv-NAME`, made if need be."""
    pins, environment = REPOSITORY / "benchmarks" / f"{name}.txt", REPOSITORY / f".venv-{name}"
    if all(_is_installed(line) for line in pins.read_text().splitlines() if not line.startswith("#")):
        return Path(sys.executable)
    python, installed = environment / "bin" / "python", environment / pins.name
    if installed.exists() and installed.read_text() == pins.read_text():
        return python
    print(f"Installing {pins.name} into {environment}", file=sys.stderr)
    subprocess.run([_python_from(least_minor), "-m", "venv", environment], check=True)
    if subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", pins], stdout=sys.stderr).returncode:
        raise PeerFailed(f"pip could not install {pins}. Its message is above.")
    # Written last, so that an interrupted install is done again.
    installed.write_text(pins.read_text())
    return python


def run_module(python: Path, module: str, *arguments: object) -> Any:
    """The JSON on the last line that it prints."""
    environment = {**os.environ, **TUNED_ENVIRONMENT, **OFFLINE}
    command = [python, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise PeerFailed(f"{module} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _is_installed(pin: str) -> bool:
    name, _, version = pin.partition("==")
    return any(each.version.partition("+")[0] == version for each in metadata.distributions(name=name))


def _python_from(least_minor: int) -> str:
    if sys.version_info >= (3, least_minor):
        return sys.executable
    search = [REPOSITORY / "scripts" / "find-python", str(least_minor)]
    if not (found := subprocess.check_output(search, text=True).strip()):
        raise PeerFailed(f"This peer needs Python 3.{least_minor} or later. Install one.")
    return found
