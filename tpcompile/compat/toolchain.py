"""The tools that Inductor needs beside torch."""

from torch._inductor.exc import InvalidCxxCompiler, TritonMissing

_WITHOUT_INDUCTOR = 'or compile with options={"codegen": "eager"}, which runs each op by itself.'


def missing_tool(error: BaseException) -> str | None:
    """The message for an error that says that Inductor lacks one."""
    if isinstance(error, InvalidCxxCompiler):
        return f"Inductor found no working C++ compiler. Install g++, name one in CXX, {_WITHOUT_INDUCTOR}"
    if isinstance(error, TritonMissing):
        return f"Inductor needs Triton on a GPU, and found none. Run pip install triton, {_WITHOUT_INDUCTOR}"
    return None
