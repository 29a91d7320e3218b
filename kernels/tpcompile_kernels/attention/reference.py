"""The attention ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs.

They take a mask's summary for the sake of the signature, and read only the mask.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..precision import widened
from .backward import backward_outputs
from .forward import forward_outputs
from .scores import HIGHEST_SINK, LOG2_E
from .scoring import Scoring, within_fp32
from .spans import GRANULE
from .summary import NEGLIGIBLE, granules, summary_output


def band_mask(
    q_length: int, kv_length: int, lowest: int | None, highest: int | None, device: torch.device
) -> Tensor:
    """[Lq, Lk], true where key index minus query index lies within the bounds."""
    offsets = torch.arange(kv_length, device=device) - torch.arange(q_length, device=device)[:, None]
    inside = torch.ones_like(offsets, dtype=torch.bool)
    if lowest is not None:
        inside &= offsets >= lowest
    if highest is not None:
        inside &= offsets <= highest
    return inside


def _masked(scores: Tensor, scoring: Scoring) -> Tensor:
    mask = scoring.mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, within_fp32(scoring.fill))
    q_length, kv_length = scores.shape[-2:]
    inside = band_mask(q_length, kv_length, scoring.lowest, scoring.highest, scores.device)
    return scores.where(inside, -torch.inf)


def _peak(bias: Tensor) -> Tensor:
    return pad(bias, (0, 1), value=-torch.inf).amax(-1, keepdim=True)  # there may be no keys


def _zero_if_empty(statistic: Tensor) -> Tensor:
    return statistic.masked_fill(statistic.isneginf(), 0.0)


def _per_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    return widened(tensor).repeat_interleave(q.shape[1] // max(tensor.shape[1], 1), dim=1)


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Scores less their row's largest bias, and their derivatives by the products.

    The scores have one more column than there are keys. It is the sinks, or else -inf.
    """
    scores = widened(q) @ _per_query_head(k, q).mT * scoring.scale
    slopes = scores.new_full((), scoring.scale)
    if scoring.softcap:
        squashed = torch.tanh(scores / scoring.softcap)
        scores, slopes = scoring.softcap * squashed, slopes * (1 - squashed.square())
    if scoring.mask is not None and not scoring.mask.is_floating_point():
        slopes = slopes * scoring.mask
    shift = _zero_if_empty(_peak(_masked(scores.new_zeros(scores.shape[-2:]), scoring)))
    sinks = scores.new_full((*scores.shape[:3], 1), -torch.inf)
    if scoring.sinks is not None:
        sinks = (sinks.copy_(scoring.sinks[..., None]) - shift).clamp(max=HIGHEST_SINK.value)
    return torch.cat([_masked(scores, scoring) - shift, sinks], -1), slopes


def attention_forward_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out, lse = forward_outputs(q, v)
    scores, _ = _scores(q, k, Scoring(mask, summary, scale, softcap, lowest, highest, fill, sinks))
    lse.copy_(scores.logsumexp(-1) * LOG2_E.value)
    weights = scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0.0)
    out.copy_(weights[..., :-1] @ _per_query_head(v, q))
    return out, lse


def attention_backward_reference(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
    sinks: Tensor | None = None,
) -> list[Tensor]:
    dq, dk, dv, *dsinks = gradients = backward_outputs(q, k, v, sinks)
    scores, slopes = _scores(q, k, Scoring(mask, summary, scale, softcap, lowest, highest, fill, sinks))
    weights = (scores * LOG2_E.value - _zero_if_empty(lse)[..., None]).exp2()
    weights, sink_weights = weights[..., :-1], weights[..., -1:]
    grad_out = widened(grad_out)
    expected = (grad_out * out).sum(-1, keepdim=True)
    grad_products = weights * slopes * (grad_out @ _per_query_head(v, q).mT - expected)
    groups = (k.shape[1], q.shape[1] // max(k.shape[1], 1))
    dq.copy_(grad_products @ _per_query_head(k, q))
    dk.copy_((grad_products.mT @ widened(q)).unflatten(1, groups).sum(2))
    dv.copy_((weights.mT @ grad_out).unflatten(1, groups).sum(2))
    if dsinks:
        dsinks[0].copy_((-sink_weights * expected).squeeze(-1))
    return gradients


def attention_decode_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
    sinks: Tensor | None = None,
) -> Tensor:
    return attention_forward_reference(q, k, v, mask, None, scale, softcap, lowest, highest, fill, sinks)[0]


def _row_spans(needed: Tensor, full: Tensor, step: int, length: int) -> list[Tensor]:
    """The fields of `Spans` for each row of cells that are `step` long."""
    starts = torch.arange(needed.shape[-1], device=needed.device) * step
    full_begin = starts.where(full, length).amin(-1)
    return [
        starts.where(needed, length).amin(-1),
        (starts + step).clamp(max=length).where(needed, 0).amax(-1),
        full_begin,
        starts.where(~full & (starts > full_begin[..., None]), length).amin(-1),
    ]


def attention_mask_summary_reference(
    mask: Tensor, q_length: int, lowest: int | None, highest: int | None, fill: float
) -> Tensor:
    summary = summary_output(mask, q_length)
    if mask.numel() == 0 or q_length == 0:
        return summary.zero_()
    kv_length, step = mask.shape[3], GRANULE.value
    zeros = mask.new_zeros((q_length, kv_length), dtype=torch.float32)
    bias = _masked(zeros, Scoring(mask, lowest=lowest, highest=highest, fill=fill)).float()
    peak = _peak(bias)
    hidden = bias.isneginf() | (bias - peak <= NEGLIGIBLE.value)
    full = bias == 0 if mask.is_floating_point() else (bias == 0) & mask
    rows = _row_spans(~hidden, full, 1, kv_length)
    rows[3] = rows[3].where(peak[..., 0] == 0, 0)

    members = (
        torch.arange(granules(q_length) * step, device=mask.device).clamp(max=q_length - 1).view(-1, step)
    )
    merges = (torch.amin, torch.amax, torch.amax, torch.amin)
    query_spans = [merge(field[..., members], -1) for merge, field in zip(merges, rows, strict=True)]
    begin, end, full_begin, full_end = (field[..., None, :] for field in query_spans)
    firsts = torch.arange(0, kv_length, step, device=mask.device)[:, None]
    ends = (firsts + step).clamp(max=kv_length)
    needed, full = (begin < ends) & (end > firsts), (full_begin <= firsts) & (full_end >= ends)
    key_spans = _row_spans(needed, full, step, q_length)
    records = [torch.stack(spans, -1).flatten(-2).int() for spans in (query_spans, key_spans)]
    shifts = pad(_zero_if_empty(peak[..., 0]), (0, -q_length % step))
    return summary.copy_(torch.cat([*records, shifts.view(torch.int32)], -1))
