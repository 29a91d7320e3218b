"""Each split of a scaled product is right, and is a call that an H100 accepts."""

import pytest
import torch
import torch.nn.functional as F

from tpcompile.compat import TorchDispatchMode
from tpcompile.compiler.cost.products import matmul_flops
from tpcompile.rules import Call, rule_for
from tpcompile.testing.validate import DYNAMIC, validate

aten, FP8 = torch.ops.aten, torch.float8_e4m3fn
V1, V2 = aten._scaled_mm.default, aten._scaled_mm_v2.default
RECIPES = {"tensor": "TensorWise", "row": "RowWise", "1x128": "BlockWise1x128", "128x128": "BlockWise128x128"}
PAIRS = [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128"), ("128x128", "1x128")]


def blocks(size):
    return -(-size // 128)


def layout_of(op, kind, is_second, rows, k):
    """The shape and strides that CUDA wants of a scale, whose matrix has `rows` for m or n."""
    if kind == "tensor":
        return (), ()
    if op is V2 and kind != "row":
        shape = (rows, blocks(k)) if kind == "1x128" else (-(-blocks(k) // 4) * 4, blocks(rows))
        return shape, (1, shape[0])
    shape, strides = {
        "row": ((rows, 1), (1, 1)),
        "1x128": ((rows, blocks(k)), (1, rows)),
        "128x128": ((blocks(rows), blocks(k)), (blocks(k), 1)),
    }[kind]
    return (shape[::-1], strides[::-1]) if is_second else (shape, strides)


class AsOnH100(TorchDispatchMode):
    """A CPU has no block scales, and takes any strides."""

    def __init__(self, kinds):
        super().__init__()
        self.kinds = kinds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in (V1, V2):
            return op(*args, **(kwargs or {}))
        call = Call(op, args, kwargs or {})
        a, b, *scales = call.operands[:4]
        assert a.is_contiguous() and b.mT.is_contiguous() and not b.shape[0] % 16 and not b.shape[1] % 16
        assert "128" not in self.kinds[0] or not a.shape[0] % 4
        a, b = (self.scaled(op, i, x, scales[i]) for i, x in enumerate((a, b.mT)))
        return (a @ b.mT + call.named["bias"]).to(call.named["out_dtype"])

    def scaled(self, op, i, x, scale):
        kind = self.kinds[i]
        shape, strides = layout_of(op, kind, i, *x.shape)
        assert scale.shape == shape
        assert all(n == 1 or a == b for n, a, b in zip(shape, scale.stride(), strides, strict=True))
        if kind != "tensor":
            scale = scale.mT if (kind == "128x128" if op is V2 and kind != "row" else i) else scale
        if "128" in kind:
            scale = scale.repeat_interleave(128, 1).repeat_interleave(128 if kind == "128x128" else 1, 0)
            scale = scale[: x.shape[0], : x.shape[1]]
        return x.float() * scale


def product(op, kinds, m, k, n, dtype=torch.float32):
    """Of small whole numbers and powers of two, whose sums no order rounds."""
    a, b = torch.randint(-2, 3, (m, k)).to(FP8), torch.randint(-2, 3, (n, k)).to(FP8).mT
    scales = [torch.empty_strided(*layout_of(op, kinds[i], i, rows, k)) for i, rows in enumerate((m, n))]
    scales = [x.copy_(2.0 ** torch.randint(-1, 2, x.shape)) for x in scales]
    if op is V2:
        recipes = [getattr(F.ScalingType, RECIPES[kind]).value for kind in kinds]
        scales = [each for x, recipe in zip(scales, recipes, strict=True) for each in ([x], [recipe], [])]
    args = (a, b, *scales, torch.randint(9, (n,)).float(), *[None] * (op is V1), dtype)
    return Call(op, args, {}, op(*args))


def splittable(call):
    """Which of m, k and n."""
    rule = rule_for(call)
    dims = (*rule.operands[0].dims, rule.operands[1].dims[1])
    return "".join(name for name, dim in zip("mkn", dims, strict=True) if dim.factors[0] not in rule.whole)


@pytest.mark.parametrize("op", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_every_split_is_right(op, kinds):
    torch.manual_seed(0)
    sizes = {"tensor": (DYNAMIC, 16 * DYNAMIC, 48), "row": (DYNAMIC, 48, 48), "1x128": (12, 512, 256)}
    with AsOnH100(kinds):
        call = product(op, kinds, *sizes.get(kinds[0], (256, 512, 48)))
        found = validate(call)
    assert splittable(call) == "mkn" and found.strategies > 6 and not found.failures


@pytest.mark.parametrize("op", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize("k, n, want", [(320, 256, "mn"), (512, 192, "mk"), (384, 128, None)])
def test_a_short_or_spare_block_keeps_its_dimension_whole(op, k, n, want):
    with AsOnH100(kinds := ("1x128", "128x128")):
        call = product(op, kinds, 8, k, n)
        assert not validate(call).failures
    assert splittable(call) == (want or ("mkn" if op is V1 else "mn"))


def test_no_partial_sum_is_rounded_to_8_bits():
    with AsOnH100(kinds := ("tensor", "tensor")):
        assert splittable(product(V1, kinds, 8, 32, 32, FP8)) == "mn"


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_it_costs_as_a_product(kinds):
    with AsOnH100(kinds):
        call = product(V1, kinds, 256, 512, 384)
    assert matmul_flops(rule_for(call), [x.shape for x in call.operands]) == 2 * 256 * 512 * 384
