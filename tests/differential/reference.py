"""What one process computes, and whether another result differs from that by more than rounding."""

import functools
import warnings

import torch

from tpcompile.compat import TorchDispatchMode, write_count
from tpcompile.tools.verify.rounding import compare

from .program import SCOPE

SAMPLES = 16


class Invalid(Exception):
    """One process refuses the program, or it is outside what tpcompile promises."""


class Unstable(Exception):
    """Rounding alone changes the results so much that a comparison says nothing."""


class Reference:
    """One call. `results` has the outputs, the inputs that are written to and the gradients, by name."""

    def __init__(self, program, lengths):
        self.program, self.lengths = program, lengths
        self.inputs = dict(zip(program.inputs, program.values(lengths), strict=True))
        self.tangents, self.written = {}, []
        try:
            with warnings.catch_warnings(action="ignore"):
                self.results = self._run()
        except Exception as error:
            raise Invalid(error) from error
        if any(program.inputs[name].spec is not None for name in self.written):
            raise Invalid("a write to a shard")
        if not all(x.isfinite().all() for x in self.results.values()):
            raise Invalid("a result is not finite")

    def _run(self, function=None):
        program, generator = self.program, torch.Generator().manual_seed(self.program.seed + 1)
        leaves = {n: x.clone().requires_grad_(program.inputs[n].grad) for n, x in self.inputs.items()}
        given = {name: x.clone() for name, x in leaves.items()}  # a leaf could not be written to
        outputs = (function or program.function)(SCOPE["mark"], *given.values())
        outputs = dict(zip(program.outputs, outputs, strict=True))
        self.written = self.written or [name for name, x in given.items() if write_count(x)]
        results = outputs | {f"input {name}": given[name] for name in self.written}
        for name, x in results.items():
            if x.requires_grad and name not in self.tangents:
                self.tangents[name] = torch.randn(x.shape, generator=generator, dtype=x.dtype)
        if self.tangents:
            torch.autograd.backward([results[name] for name in self.tangents], list(self.tangents.values()))
        results |= {f"gradient {name}": x.grad for name, x in leaves.items() if x.grad is not None}
        return {name: x.detach() for name, x in results.items()}

    @functools.cached_property
    def _samples(self):
        with _Jitter(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            try:
                return [self._run() for _ in range(SAMPLES)]
            except (RuntimeError, IndexError) as error:
                raise Unstable(error) from error

    def survives_tracing(self):
        """Whether PyTorch's own compiler gets these results, with no marks and no tpcompile."""
        torch.compiler.reset()
        how = {"backend": "aot_eager_decomp_partition", "fullgraph": True, "dynamic": bool(self.lengths)}
        try:
            with warnings.catch_warnings(action="ignore"):
                results = self._run(torch.compile(self.program.function, **how))
        except Exception:
            return False
        pairs = ((results.get(name), x.double()) for name, x in self.results.items())
        return all(
            x is not None and (x.double() - want).norm() <= want.norm() / 50 + 1e-3 for x, want in pairs
        )

    def spec_of(self, result):
        kind, _, name = result.rpartition(" ")
        return self.program.inputs[name].spec if kind else self.program.outputs[name]

    def assert_matches(self, results, place):
        """`results` are those of the rank at `place`."""
        for name, full in self.results.items():
            part = functools.partial(self.program.shard, spec=self.spec_of(name), place=place)
            got, want = results[name], part(full)
            where = f"{name} on {place}" + (f" at {self.lengths}" if self.lengths else "")
            assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{where} is {got.shape}, {got.dtype}"
            if torch.allclose(got, want, rtol=1e-11, atol=1e-12):
                continue
            samples = [sample[name] for sample in self._samples]
            size = full.double().norm().clamp_min(1e-3)
            limit = size / 10 if full.is_floating_point() else 0
            if any((sample.double() - full.double()).norm() > limit for sample in samples):
                raise Unstable(name)
            wrong = compare(got, want, want, map(part, samples))
            assert not wrong, f"{where} has {wrong.got} at {wrong.worst}, and one process has {wrong.wanted}"


def references(program):
    if "references" not in vars(program):
        vars(program)["references"] = [Reference(program, lengths) for lengths in program.lengths]
    return vars(program)["references"]


def values_of(program):
    """Every value of the first call, by name."""
    scope = dict(SCOPE)
    for name, x in references(program)[0].inputs.items():
        scope[name] = x.clone().requires_grad_(program.inputs[name].grad).clone()
    with torch.autocast("cpu", torch.float16, enabled=program.autocast):
        exec("\n".join(program.lines), scope)
    return scope


class _Jitter(TorchDispatchMode):
    """Adds a rounding error to each op's result. Small integers are exact, so they get none."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else [result]:
            if torch.is_tensor(x) and x.is_floating_point() and not func.is_view:
                noise = torch.rand(x.shape, generator=self.generator, dtype=torch.float64) - 0.5
                is_exact = (x == x.round()) & (x.abs() < 16)
                x.copy_(x * (1 + noise * 3 * torch.finfo(x.dtype).eps * ~is_exact))
        return result
