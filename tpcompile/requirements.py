"""The versions of torch and Triton that tpcompile is tested with, and what is said about any other.

It is imported before any private name of torch, and so uses none.
"""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType

# The oldest and the newest release, as in pyproject.toml.
TESTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}


def check_torch() -> None:
    """A newer torch may work, and so is tried with a warning."""
    import torch

    oldest, newest = TESTED["torch"]
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))  # as in 2.14.0a0+git1234
    if release < oldest:
        raise ImportError(f"{_versions('torch')}, which is too old. {_mend('torch')}")
    if release > newest:
        advice = "It may work: check your model with `tpcompile verify`"
        warnings.warn(f"{_versions('torch')}. {advice}. {_mend('torch')}", stacklevel=2)


@contextlib.contextmanager
def naming_versions() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if reason := version_mismatch(error):
            raise ImportError(reason) from error
        raise


def version_mismatch(error: BaseException) -> str | None:
    """The message for an error that says that torch or Triton lacks a module or a name."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        module = error.obj.__name__
    else:
        module = (error.name or "") if isinstance(error, ImportError) else ""
    package = module.partition(".")[0]
    return f"{_versions(package)}: {error}. {_mend(package)}" if package in TESTED else None


def _versions(package: str) -> str:
    oldest, newest = ("{}.{}".format(*release) for release in TESTED[package])
    version = getattr(sys.modules.get(package), "__version__", None)
    found = f"this is {package} {version}" if version else "it cannot be imported"
    return f"tpcompile supports {package} {oldest} to {newest}, and {found}"


def _mend(package: str) -> str:
    oldest, (major, minor) = TESTED[package]
    return f"To get a supported one: pip install '{package}>={oldest[0]}.{oldest[1]},<{major}.{minor + 1}'"
