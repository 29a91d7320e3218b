"""The values that flags take. Each function reads one, or says in a line what is wrong with it."""

import math
import os
import re
from argparse import ArgumentTypeError
from pathlib import Path

# The passes take longer with each rank along an axis, and far longer on the one that splits weights.
MAX_AXES, MAX_RANKS, MAX_AXIS, MAX_TENSOR_AXIS = 5, 2**17, 4096, 256
MAX_COUNT = 2**24
_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}


def positive(text: str) -> int:
    digits = text.strip()
    if not digits.isdecimal() or not digits.strip("0"):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    if len(digits) > 16 or int(digits) > MAX_COUNT:
        raise ArgumentTypeError(f"{text!r} is above the limit of {MAX_COUNT:,}")
    return int(digits)


def mesh(text: str) -> dict[str, int]:
    """`dp=64,tp=8`, with the outermost axis first. A bare number is the size of `tp`."""
    sizes: dict[str, int] = {}
    for part in (f"tp={text}" if text.strip().isdecimal() else text).strip().removesuffix(",").split(","):
        name, equals, size = (word.strip() for word in part.partition("="))
        if not equals or not name.isidentifier():
            raise ArgumentTypeError(f"{text!r} is not a mesh. Write it as tp=8 or dp=4,tp=8")
        name = "tp" if name.lower() == "tp" else name
        if name in sizes:
            raise ArgumentTypeError(f"{text!r} names the axis {name} twice")
        try:
            sizes[name] = positive(size)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"the size of the axis {name}: {error}") from None
    if len(sizes) > MAX_AXES or math.prod(sizes.values()) > MAX_RANKS:
        raise ArgumentTypeError(f"{text!r} is above the limit of {MAX_AXES} axes and {MAX_RANKS:,} ranks")
    for name, ranks in sizes.items():
        limit = MAX_TENSOR_AXIS if name == ("tp" if "tp" in sizes else list(sizes)[-1]) else MAX_AXIS
        if ranks > limit:
            raise ArgumentTypeError(f"the axis {name} has {ranks:,} ranks, above its limit of {limit:,}")
    return sizes


def dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, others in _DTYPES.items():
        if word == name or word in others:
            return name
    raise ArgumentTypeError(f"{text!r} is not a dtype. Choose from {', '.join(_DTYPES)}")


def model(text: str) -> str:
    """What reads as a path must exist. Anything else may be a name on the hub."""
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
