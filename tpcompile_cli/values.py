"""The `type` of each flag. A function parses one value, or says in one line what is wrong with it."""

import importlib.util
import json
import os
import re
import reprlib
import runpy
from argparse import ArgumentTypeError
from pathlib import Path
from types import SimpleNamespace


def _read_library_file(path: str) -> SimpleNamespace:
    """Without importing `tpcompile`, which imports torch."""
    package = importlib.util.find_spec("tpcompile")
    assert package and package.origin
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).parent / path)))


limits, roles = _read_library_file("api/limits.py"), _read_library_file("api/roles.py")

_MESH_FORM = "Write it as tp=8 or dp=4,tp=8"
_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}


def positive(text: str, limit: int = limits.MAX_COUNT) -> int:
    digits, shown = text.strip(), reprlib.repr(text)
    if digits.isdecimal() and (len(digits) > 16 or int(digits) > limit):
        raise ArgumentTypeError(f"{shown} is above the limit of {limit:,}")
    if not digits.isdecimal() or not int(digits):
        raise ArgumentTypeError(f"{shown} is not a whole number above 0")
    return int(digits)


def processes(text: str) -> int:
    return positive(text, limits.MAX_PROCESSES)


def mesh(text: str) -> dict[str, int]:
    """`dp=64,tp=8`, with the outermost axis first. A bare number is the size of `tp`."""
    if len(text) > limits.MAX_CHARACTERS:
        raise ArgumentTypeError(
            f"it has {len(text):,} characters, above the limit of {limits.MAX_CHARACTERS:,}. {_MESH_FORM}"
        )
    sizes: dict[str, int] = {}
    for part in (f"tp={text}" if text.strip().isdecimal() else text).strip().removesuffix(",").split(","):
        name, equals, size = (word.strip() for word in part.partition("="))
        if not equals or not name.isidentifier():
            raise ArgumentTypeError(f"{text!r} is not a mesh. {_MESH_FORM}")
        name = _axis_name(name)
        if name in sizes:
            raise ArgumentTypeError(f"{text!r} names the axis {name} twice. Give each axis a name of its own")
        try:
            sizes[name] = positive(size)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"the size of the axis {name}: {error}") from None
    if excess := limits.mesh_excess(list(sizes.values())):
        raise ArgumentTypeError(f"the mesh {excess}")
    return sizes


def axis_names(text: str) -> tuple[str, ...]:
    """`dp` or `dp,cp`. An empty text names none, which takes a role away after --versus."""
    return tuple(_axis_name(part) for part in text.split(",") if part.strip())


def _axis_name(text: str) -> str:
    return "tp" if text.strip().lower() == "tp" else text.strip()


def dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, others in _DTYPES.items():
        if word == name or word in others:
            return name
    raise ArgumentTypeError(f"{text!r} is not a dtype. Choose from {', '.join(_DTYPES)}")


def model(text: str) -> str:
    """A path must exist. Anything else may be a name on the Hugging Face Hub."""
    text = os.path.expanduser(text.strip())
    file, colon, function = text.rpartition(":")
    if os.path.exists(text) and not text.endswith(".py"):
        return text
    if text.endswith(".py"):
        raise ArgumentTypeError(f"name the function that builds the model, as in {text}:build")
    if colon and file.endswith(".py"):
        input_file(file)
        if not function.isidentifier():
            raise ArgumentTypeError(f"{function!r} is not a function's name. Write {file}:build, for example")
    elif text.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text):
        raise ArgumentTypeError(
            f"there is no file or folder {text!r}. Give a Hugging Face name or folder, or file.py:function"
        )
    return text


def config_change(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(name.isidentifier() for name in key.split(".")):
        raise ArgumentTypeError(f"{text!r} is not a change. Write it as vocab_size=1024")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return key, value


def input_file(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise ArgumentTypeError(f"{text!r} is a folder. Give a file")
    if not os.path.exists(path):
        raise ArgumentTypeError(f"there is no file {text!r}")
    return path


def output_file(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise ArgumentTypeError(f"{text!r} is a folder. Give a file")
    if not os.path.isdir(path.parent):
        raise ArgumentTypeError(f"cannot write {text!r}: there is no folder {str(path.parent)!r}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ArgumentTypeError(f"cannot write {text!r}: permission denied")
    return path
