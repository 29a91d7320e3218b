"""Builds the native library on first use, and keeps it in the user's cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from tpcompile_kernels.files import cache_folder

from .agreement import Unavailable

_SOURCES = [Path(__file__).with_name(name) for name in ("channel.cpp", "protocol.h", "reduce.h")]
_FLAGS = ["-std=c++17", "-O3", "-fwrapv", "-fno-trapping-math", "-shared", "-fPIC", "-pthread"]


@functools.cache
def source_digest() -> str:
    """The version of the protocol, and of the segments' layout."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]


def load_library() -> ctypes.CDLL:
    flags = _FLAGS + ["-mavx2"] * torch.backends.cpu.get_cpu_capability().startswith("AVX")
    # Hosts of several kinds may share a home folder.
    facts = (source_digest(), flags, platform.machine(), platform.libc_ver())
    name = f"channel-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.so"
    try:
        return _load_from(_private_folder() / name, flags)
    except OSError:  # no home, or one that is read-only or may not hold programs
        with tempfile.TemporaryDirectory() as folder:
            return _load_from(Path(folder, name), flags)


def _private_folder() -> Path:
    """The library is code that this process will run, so no other user may be able to replace it."""
    folder = cache_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _load_from(library: Path, flags: list[str]) -> ctypes.CDLL:
    if not _is_intact(library):
        import fcntl  # not on Windows

        with open(library.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank builds, and the others wait
            if not _is_intact(library):
                _build(library, flags)
    return ctypes.CDLL(str(library))


def _is_intact(library: Path) -> bool:
    """`dlopen` maps a truncated file, and the process then dies of SIGBUS."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return data == _sealed(data[: -hashlib.sha256().digest_size])


def _sealed(code: bytes) -> bytes:
    """Appends a digest, which the loader ignores. Two files could not be replaced atomically."""
    return code + hashlib.sha256(code).digest()


def _compilers() -> list[str]:
    return [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]


def find_compiler() -> list[str] | None:
    return next((words for words in map(shlex.split, _compilers()) if shutil.which(words[0])), None)


def _build(library: Path, flags: list[str]) -> None:
    if (compiler := find_compiler()) is None:
        raise Unavailable(f"no C++ compiler was found ({', '.join(_compilers())}); install one, or set CXX")
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        done = subprocess.run([*compiler, *flags, _SOURCES[0], "-o", built], capture_output=True, text=True)
        if done.returncode:
            output = done.stderr.strip()[:300]
            raise Unavailable(f"{compiler[0]} could not build {_SOURCES[0].name}: {output}")
        built.write_bytes(_sealed(built.read_bytes()))
        built.replace(library)
