"""Files that outlive a process. The compiler shares these, so nothing here imports torch or Triton."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path


def cache_folder() -> Path:
    """This user's, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tpcompile")


def source_digest(packages: Iterable[Path]) -> str:
    """Of every Python file in these folders, so that a cache misses after an upgrade or an edit."""
    files = (path for package in packages for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()


def write_atomically(path: Path, text: str) -> None:
    """A reader sees an earlier file or this one, and never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_text(text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
