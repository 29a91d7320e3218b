"""Traces a program's joint graph as AOTAutograd does, in a twentieth of the time.

The steps are the same: autograd, functionalization and Inductor's decompositions. But they are taken once,
with the compiler's own recorder, and on real tensors unless fake ones are asked for.
"""

import contextlib

import sympy
import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, PlainAOTInput, PlainAOTOutput
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.compat import TorchDispatchMode, aten, collectives, on_fake_tensors, tree_map_only
from tpcompile.compiler.ir.recorder import Recorder
from tpcompile.runtime import boundary
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS


class Blanks(TorchDispatchMode):
    """Stands in for a fake mode. Ops run on real tensors whose values mean nothing, which is far quicker."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is FROM_SHARDS or func is TO_SHARDS:
            shape_of = boundary._full_shape if func is FROM_SHARDS else boundary._shard_shape
            return args[0].new_ones(shape_of(args[0], annotation_of(args[1])))
        if func.namespace == collectives.name:
            return args[0].new_zeros(_shape_after(func.overloadpacket, *args))
        with contextlib.suppress(RuntimeError, IndexError):  # such as a division by zero
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _blank(x, "meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: _blank(x, "cpu").zero_(), func(*args, **kwargs))

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def _shape_after(collective, x, *arguments):
    if collective is collectives.all_gather_into_tensor:
        return (len(x) * arguments[0], *x.shape[1:])
    if collective is collectives.reduce_scatter_tensor:
        return (len(x) // arguments[1], *x.shape[1:])
    return (sum(arguments[0]), *x.shape[1:]) if collective is collectives.all_to_all_single else x.shape


def _blank(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


class Joint:
    """A rank's joint graph. It takes lengths, inputs and tangents. `results` names its outputs."""

    def __init__(self, reference, annotate, fake):
        program = reference.program
        self.mode = FakeTensorMode(shape_env=ShapeEnv()) if fake else Blanks()
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.lengths = {name: self._symbol(name, size) for name, size in reference.lengths.items()}
        self._symbols = {name: length.node.expr for name, length in self.lengths.items()}
        for name, length in self.lengths.items():
            self._placeholder(f"primals_{name}", length)
        locals_ = {}
        for name, x in program.inputs.items():
            local = program.shard(reference.inputs[name], x.spec, annotate.place)
            if fake:
                shape = [self.lengths.get(*sizes) for sizes in zip(x.shape, local.shape, strict=True)]
                with self.mode:
                    local = torch.empty(shape, dtype=local.dtype)
            locals_[name] = self._placeholder(f"primals_{name}", local)
        self._tracer = _Tracer(self.graph, self.mode, self.root)
        self._trace(reference, annotate, locals_)
        self.module = _LazyGraphModule(self.root, self.graph)

    def _symbol(self, name, size):
        source, shapes = torch._dynamo.source.ConstantSource(name), self.mode.shape_env
        symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return shapes.create_symintnode(symbol, hint=size, source=source)

    def holds_at(self, lengths):
        """Whether the guards so far allow these lengths."""
        guards = self.mode.shape_env.guards if lengths else ()
        return all(self._at(lengths, guard.expr) for guard in guards)

    def size_at(self, lengths, size):
        return size if isinstance(size, int) else int(self._at(lengths, size))

    def _at(self, lengths, expression):
        return expression.xreplace(
            {self._symbols[name]: sympy.Integer(size) for name, size in lengths.items()}
        )

    def _placeholder(self, name, value):
        inputs = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(inputs[-1]) if inputs else contextlib.nullcontext():
            node = self.graph.placeholder(name)
        node.meta.update(val=value, desc=PlainAOTInput(len(inputs)))
        return node

    def _trace(self, reference, annotate, placeholders):
        program, tracer = reference.program, self._tracer
        with on_fake_tensors(self.mode), torch.enable_grad(), tracer, _functionalizing():
            leaves, wholes = {}, {}
            for name, x in program.inputs.items():
                leaves[name] = leaf = tracer.enter(placeholders[name]).requires_grad_(x.grad)
                wholes[name] = leaf.clone() if x.grad and name in reference.written else leaf
                if x.spec is not None:
                    wholes[name] = annotate.read(leaf, x.spec, reference.inputs[name].shape, x.weight)
            outputs = program.function_with(checkpoint=tracer.checkpoint)(annotate.mark, *wholes.values())
            results = {
                name: x if spec is None else annotate.shard(x, spec)
                for (name, spec), x in zip(program.outputs.items(), outputs, strict=True)
            }
            results |= {f"input {name}": wholes[name] for name in reference.written}
            nodes = {name: tracer.leave(x) for name, x in results.items()}
            forward, tangents = set(self.graph.nodes), []
            for i, name in enumerate(reference.tangents):
                with tracer.paused():
                    value = torch.ones(results[name].shape, dtype=results[name].dtype)
                tangents.append(tracer.enter(self._placeholder(f"tangents_{i}", value)))
            wanted = [name for name in leaves if f"gradient {name}" in reference.results]
            if wanted:
                gradients = torch.autograd.grad(
                    [results[name] for name in reference.tangents],
                    [leaves[name] for name in wanted],
                    tangents,
                )
                nodes |= {f"gradient {n}": tracer.leave(x) for n, x in zip(wanted, gradients, strict=True)}
        if tangents:
            for node in self.graph.nodes:
                is_forward = node in forward or isinstance(node.meta["val"], torch.SymInt)
                node.meta["partitioner_tag"] = "is_forward" if is_forward else "is_backward"
        # As AOTAutograd has it, the graph itself writes to the inputs that need no gradient.
        self.written = [name for name in reference.written if not wholes[name].requires_grad]
        for name in self.written:
            write = self.graph.call_function(
                aten.copy_.default, (placeholders[name], nodes.pop(f"input {name}"))
            )
            write.meta.update(val=placeholders[name].meta["val"], partitioner_tag="must_be_in_forward")
        self.results = list(nodes)
        self.graph.output(tuple(nodes.values())).meta["desc"] = [
            GradAOTOutput(PlainAOTInput(i)) if name.startswith("gradient") else PlainAOTOutput(i)
            for i, name in enumerate(nodes)
        ]
        self.graph.eliminate_dead_code()


@contextlib.contextmanager
def _functionalizing():
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


class _Tracer(Recorder):
    def __init__(self, graph, mode, root):
        super().__init__(graph, mode)
        self.root, self.is_paused = root, False

    def enter(self, placeholder):
        return torch._to_functional_tensor(self._bind(placeholder))

    def leave(self, x):
        torch._sync(x)
        return self._argument(torch._from_functional_tensor(x))

    def checkpoint(self, region, *inputs, use_reentrant):
        self._meta = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": len(self.graph.nodes)}
        results = region(*inputs)
        self._meta = {}
        return results

    @contextlib.contextmanager
    def paused(self):
        self.is_paused = True
        torch._disable_functionalization()
        yield
        torch._enable_functionalization(reapply_views=True)
        self.is_paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        assert func is not aten._local_scalar_dense.default, "the program branches on a value"
        if func is MARK:
            self._add(MARK, (self._argument(args[0]), *args[1:]), {}, None)
            return None
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            name = f"constant{len(self.graph.nodes)}"
            self.root.register_buffer(name, args[0])
            constant = self.graph.get_attr(name)
            constant.meta["val"] = aten.lift_fresh_copy.default(args[0])
            value = constant.meta["val"].clone()
            self._add(aten.lift_fresh_copy.default, (constant,), {}, value)
            return value
        return super().__torch_dispatch__(func, types, args, kwargs)
