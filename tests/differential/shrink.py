"""Makes a failing program smaller, one change at a time, for as long as it fails in the same way."""

import re
from dataclasses import replace

from .program import Input, Program, axes_in, defined_by, names_in, spec_of
from .reference import Invalid, values_of


def shrink(program, fails):
    """`fails` tells whether a program still shows the fault. It is also given invalid ones."""
    changes, tried = (_fewer_outputs, _fewer_steps, _plainer, _smaller_mesh, _smaller_sizes), {repr(program)}
    before = None
    while program is not before:
        before = program
        for change in changes:
            while True:
                for smaller in map(_pruned, change(program)):
                    is_new = repr(smaller) not in tried
                    tried.add(repr(smaller))
                    if is_new and smaller.outputs and fails(smaller):
                        program = smaller
                        break
                else:
                    break
    return program


def _pruned(program):
    """Drops what no output depends on. A write may reach any view, so it stays while its target does."""
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if line.startswith("mark(") or defined_by(line) in needed | {None}:
            lines.insert(0, line)
            needed.update(() if line.startswith("mark(") else names_in(line))
    lines = [line for line in lines if names_in(line)[0] in needed]
    inputs = {name: x for name, x in program.inputs.items() if name in needed}
    regions = (tuple(name for name in names if name in needed - set(inputs)) for names in program.checkpoints)
    return replace(program, lines=lines, inputs=inputs, checkpoints=tuple(filter(None, regions)))


def _fewer_outputs(program):
    for name in filter(None, map(defined_by, program.lines)):
        yield replace(program, outputs={name: program.outputs.get(name)})
    for name in program.outputs:
        yield replace(program, outputs={n: spec for n, spec in program.outputs.items() if n != name})


def _fewer_steps(program):
    """A step's result becomes an input, or one of the step's operands."""
    for i, line in reversed(list(enumerate(program.lines))):
        name, others = defined_by(line), program.lines[:i] + program.lines[i + 1 :]
        if name is None:
            yield replace(program, lines=others)
        elif name not in program.outputs:
            if like := _input_like(program, name):
                yield replace(program, lines=others, inputs=program.inputs | {name: like})
            for operand in dict.fromkeys(names_in(line)[1:]):
                yield replace(program, lines=[re.sub(rf"\b{name}\b", operand, other) for other in others])


def _input_like(program, name):
    try:
        x = values_of(program)[name]
    except Invalid:
        return None
    symbols = {size: symbol for symbol, size in program.lengths[0].items()}
    shape = tuple(symbols.get(size, size) for size in x.shape)
    return Input(shape, str(x.dtype).removeprefix("torch."), x.requires_grad)


def _plainer(program):
    if program.lengths[0]:
        yield from (_resized(replace(program, lengths=({},)), lengths) for lengths in program.lengths)
        yield from (replace(program, lengths=(lengths,)) for lengths in program.lengths)
    for option in (
        "apart",
        "recorded",
        "ranks",
        "overlap",
        "sequence_parallel",
        "seed",
        "roles",
        "checkpoints",
        "autocast",
    ):
        yield replace(program, **{option: getattr(Program, option)})
    for region in program.checkpoints:
        yield replace(program, checkpoints=tuple(x for x in program.checkpoints if x != region))
    for name in program.outputs:
        yield replace(program, outputs=program.outputs | {name: None})
    for name, x in program.inputs.items():
        for plainer in (x._replace(grad=False), x._replace(weight=False), Input(x.shape, x.dtype, x.grad)):
            yield replace(program, inputs=program.inputs | {name: plainer})


def _smaller_mesh(program):
    for axis in program.mesh if len(program.mesh) > 1 else ():
        yield from _on_each_rank(_without_axis(program, axis))
    for axis, size in program.mesh.items():
        for smaller in range(2, size):
            yield from _on_each_rank(replace(program, mesh=program.mesh | {axis: smaller}))


def _on_each_rank(program):
    return (
        replace(program, ranks=None, recorded=rank) for rank in range(min(program.size, program.recorded + 1))
    )


def _without_axis(program, gone):
    def spec_without(spec):
        return spec and spec_of([axis for axis in axes_in([entry]) if axis != gone] for entry in spec)

    def mark_without(x, *spec, axes=()):
        axes = tuple(axis for axis in axes if axis != gone)
        return f"mark({', '.join([x, *map(repr, spec_without(spec)), *[f'axes={axes}'] * bool(axes)])})"

    def line_without(line):
        name = names_in(line)[0]
        return eval(line, {"mark": mark_without, name: name}) if line.startswith("mark(") else line

    roles = {role: tuple(x for x in axes if x != gone) for role, axes in (program.roles or {}).items()}
    return replace(
        program,
        roles={role: axes for role, axes in roles.items() if axes} or None,
        mesh={axis: size for axis, size in program.mesh.items() if axis != gone},
        lines=list(map(line_without, program.lines)),
        inputs={name: x._replace(spec=spec_without(x.spec)) for name, x in program.inputs.items()},
        outputs={name: spec_without(spec) for name, spec in program.outputs.items()},
    )


def _smaller_sizes(program):
    sizes = {size for x in program.inputs.values() for size in x.shape if isinstance(size, int)}
    for size in sorted(sizes, reverse=True):
        for smaller in sorted({1, 2, 3, size // 2} & set(range(1, size))):
            yield _resized(program, {size: smaller})


def _resized(program, sizes):
    inputs = {n: x._replace(shape=tuple(sizes.get(s, s) for s in x.shape)) for n, x in program.inputs.items()}
    return replace(program, inputs=inputs)
