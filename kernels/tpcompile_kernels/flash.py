"""PyTorch's own flash attention under a causal sliding window, which SDPA has no argument for.

Tensors are [B, H, L, D]. The last query sees the last `window` keys, and each earlier one a window that
starts one key sooner.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

_aten = torch.ops.aten


def flash_takes_window(q: Tensor, k: Tensor, v: Tensor) -> bool:
    head_size = q.shape[-1]
    # Between 192 and 256 some GPUs have no backward.
    fits = head_size % 8 == 0 and (head_size <= 192 or head_size == 256) and v.shape[-1] == head_size
    return q.is_cuda and q.element_size() == 2 and fits and _has_flash(q.device)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()


def _bounds(k: Tensor, window: int) -> dict[str, int]:
    """A window over all the keys is left out: it would choose the slower kernels of local attention."""
    if statically_known_true(window >= k.shape[2]):
        return {}
    return {"window_size_left": window - 1, "window_size_right": 0}


def window_forward(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> tuple[Tensor, ...]:
    """The output, and what else `window_backward` needs."""
    lengths, bounds = (q.shape[2], k.shape[2]), _bounds(k, window)
    out, *saved, _ = _aten._flash_attention_forward.default(
        *map(_by_token, (q, k, v)), None, None, *lengths, 0.0, True, False, scale=scale, **bounds
    )
    return out.transpose(1, 2), *saved


def window_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    window: int,
    scale: float,
) -> tuple[Tensor, ...]:
    lengths, bounds = (q.shape[2], k.shape[2]), _bounds(k, window)
    tensors = map(_by_token, (grad_out, q, k, v, out))
    gradients = _aten._flash_attention_backward.default(
        *tensors, lse, None, None, *lengths, 0.0, True, seed, offset, scale=scale, **bounds
    )
    return tuple(gradient.transpose(1, 2) for gradient in gradients)
