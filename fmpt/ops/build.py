"""Compiles the C kernels for this processor on first use, and caches the result."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_HEADERS = sorted(Path(__file__).parent.glob("*.h"))
_SOURCES = sorted(Path(__file__).parent.glob("*.c"))
# No fused multiply-add: ranks on different processors must round a replicated update alike.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
# On Linux the library shares torch's OpenMP threads. Elsewhere a second runtime would clash with torch's.
_THREADS = [["-fopenmp"], ["-fopenmp-simd"]] if sys.platform == "linux" else [["-fopenmp-simd"]]


def vector_units() -> str:
    """Read the processor's features, or give "" where they cannot be read."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return ""


def library() -> ctypes.CDLL:
    """Load the kernels, building them if need be. Raises `OSError` if they cannot be built.

    The file's name is a hash of the source, the command and the processor's features, so machines that share a
    home folder never load each other's builds. Without known features the build is a portable one. The name
    ends in a hash of the file itself.
    """
    units = vector_units()
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
    if units:
        command.append("-march=native")
    text = [file.read_bytes() for file in (*_HEADERS, *_SOURCES)]
    key = hashlib.sha256(repr((text, command, platform.machine(), units)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fmpt")
    stem = f"kernels-{key[:24]}"
    for file in cache.glob(f"{stem}-*.so"):
        with contextlib.suppress(OSError):
            if file.name == _name(stem, file):  # loading a file that is cut short would kill the process
                return ctypes.CDLL(str(file))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(_compile(command, folder))
            cached = built.replace(cache / _name(stem, built))
        return ctypes.CDLL(str(cached))
    except OSError:  # a cache that is read-only or full
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(_compile(command, folder))


def _name(stem: str, file: Path) -> str:
    return f"{stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"


def _compile(command: list[str], folder: str) -> str:
    target = os.path.join(folder, "kernels.so")
    for threads in _THREADS:
        done = subprocess.run([*command, *threads, *_SOURCES, "-o", target, "-lm"], capture_output=True, text=True)
        if done.returncode == 0:
            return target
    raise OSError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
