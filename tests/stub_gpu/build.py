"""Builds the stub for this interpreter's torch and Triton. It needs a CUDA build of torch, and `cc`."""

import getpass
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
_CALLERS = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
# PyTorch looks these up by name as it runs.
_LOOKED_UP = """cuInit cuCtxSetCurrent cuCtxSetLimit cuCtxSynchronize cuFuncSetAttribute cuFuncSetCacheConfig
cuModuleUnload nvmlInit_v2 nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetNvLinkRemoteDeviceType
nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetComputeRunningProcesses nvmlSystemGetCudaDriverVersion_v2
nvmlDeviceGetGpuFabricInfoV"""


def environment(folder):
    """The variables that put a new process on the stub. `folder` must outlive that process."""
    library = _build(folder)
    # `import torch` calls the entry points of this group.
    (metadata := folder / "stub_gpu-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: stub-gpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\nstub = {__package__}.operators:install\n")
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": _before("PYTHONPATH", folder, HERE.parents[1]),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Its timings are false, and must reach no cache that a GPU would read.
        "XDG_CACHE_HOME": str(folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(_compile_cache() / "inductor"),
        "TRITON_CACHE_DIR": str(_compile_cache() / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _compile_cache():
    """The stub's own, kept between runs."""
    version = importlib.metadata.version("torch")
    return Path(tempfile.gettempdir(), f"stub_gpu_{getpass.getuser()}", version)


def _before(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def _folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def _output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _build(folder):
    torch, nvidia = _folder_of("torch"), _folder_of("triton") / "backends" / "nvidia"
    headers = [torch.parent / "nvidia" / "cu13" / "include", nvidia / "include"]
    if not headers[0].exists():
        raise SystemExit("The stub GPU needs a build of torch for CUDA 13, as PyPI has for Linux.")
    driver, others, library = folder / "driver.o", folder / "others.c", folder / "libcuda.so.1"
    _output_of(
        "cc", "-O1", "-w", "-fPIC", "-c", HERE / "driver.c", "-o", driver, *(f"-I{x}" for x in headers)
    )
    imported = _output_of("nm", "-D", "--undefined-only", *(torch / "lib" / name for name in _CALLERS))
    wanted = {
        *re.findall(r"\b(?:__cuda|cuda[A-Z]|cublas)\w+", imported),
        *re.findall(r"\b(cu[A-Z]\w+)\(", (nvidia / "driver.c").read_text()),
        *_LOOKED_UP.split(),
    }
    missing = wanted - set(_output_of("nm", "--defined-only", driver).split())
    others.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))
    _output_of(
        "cc", "-w", "-shared", "-fPIC", driver, others, "-Wl,-soname,libcuda.so.1", "-o", library, "-ldl"
    )
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to(library)
    return library
