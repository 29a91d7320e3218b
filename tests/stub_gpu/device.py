"""What a process on the stub can see of it, and set."""

import contextlib
import ctypes
import functools
from collections import Counter
from dataclasses import dataclass, field

_COUNTERS = ("launches", "graph_launches", "captures", "synchronizations")
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def variable(name):
    """One of driver.c's."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name)


@contextlib.contextmanager
def listening(listener):
    """Calls `listener(kernel, programs, parameters)` for each launch of a Triton kernel."""
    callback = _Listener(lambda name, *others: listener(name.decode(), *others))
    hook = variable("on_launch")
    before, hook.value = hook.value, ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = before


@dataclass
class Activity:
    launches: int = 0  # of any kernel, also into a capture
    graph_launches: int = 0
    captures: int = 0
    synchronizations: int = 0  # times that the host waited for the device
    kernels: Counter = field(default_factory=Counter)  # Triton's, by name

    @property
    def ours(self):
        """The kernels that are not Inductor's."""
        own = (name for name in self.kernels if not name.startswith("triton_"))
        return {name.removesuffix("_kernel"): self.kernels[name] for name in own}


def activity_of(function):
    found, before = Activity(), {name: variable(name).value for name in _COUNTERS}
    with listening(lambda name, *_: found.kernels.update([name])):
        function()
    for name in _COUNTERS:
        setattr(found, name, variable(name).value - before[name])
    return found
