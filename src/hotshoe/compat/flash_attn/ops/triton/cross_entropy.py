"""The cross-entropy loss that FlashAttention writes in Triton, in plain torch."""

import torch
import torch.distributed as dist
from torch import Tensor

from hotshoe.compat._arguments import check_all, check_shape
from hotshoe.compat._norms import check_floats, widened
from hotshoe.compat._tensor_parallel import Group, summed
from hotshoe.core.errors import InputError
from hotshoe.core.validation import checked_integer, checked_number, shown

__all__ = ["cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor, labels: Tensor, precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0, logit_scale: float = 1.0, lse_square_scale: float = 0.0,
    ignore_index: int = -100, inplace_backward: bool = False, process_group: Group = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return each row's loss in float32, and the part of it that is `lse_square_scale * lse ** 2`.

    That part has no gradient of its own. With a `process_group`, each rank holds an equal share of
    the classes. `inplace_backward` only permits overwriting the logits, which is never needed here.
    """
    _check_inputs(logits, labels, precomputed_lse)
    smoothing = checked_number("label_smoothing", label_smoothing)
    scale = checked_number("logit_scale", logit_scale)
    if not 0 <= smoothing <= 1 or scale <= 0:
        raise InputError(
            f"label_smoothing must be from 0 to 1, and logit_scale above 0, "
            f"got {smoothing} and {scale}"
        )
    rank, ranks, own_classes = 0, 1, logits.shape[1]
    if process_group is not None:
        rank, ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
    scores = widened(logits) if scale == 1 else widened(logits) * scale
    # A given LSE is that of the unscaled logits. As in the original, smoothing computes it again.
    lse = _lse(scores, precomputed_lse if scale == 1 and not smoothing else None)
    labels = labels.long()
    own_labels = labels - rank * own_classes
    columns = own_labels.clamp(0, own_classes - 1)
    target = scores.gather(1, columns[:, None])[:, 0].masked_fill(columns != own_labels, 0.0)
    if smoothing:
        target = (1 - smoothing) * target + smoothing * scores.mean(1) / ranks
    if ranks > 1:
        lse, target = _over_all_ranks(lse, target, own_classes, process_group)
    is_ignored, classes = (
        labels == checked_integer("ignore_index", ignore_index),
        own_classes * ranks,
    )
    check_all(
        is_ignored | ((labels >= 0) & (labels < classes)),
        "each label must be ignore_index, or at least 0 and below the number of classes",
    )
    z_losses = checked_number("lse_square_scale", lse_square_scale) * lse.square()
    losses = (lse - target + z_losses).masked_fill(is_ignored, 0.0)
    return losses, z_losses.detach().masked_fill(is_ignored, 0.0)


def _check_inputs(logits: Tensor, labels: Tensor, precomputed_lse: Tensor | None) -> None:
    check_floats("logits", logits)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise InputError(f"logits must be (rows, classes), got {tuple(logits.shape)}")
    check_shape("labels", labels, logits.shape[:1], logits.device)
    if labels.is_floating_point() or labels.is_complex():
        raise InputError(f"labels must be integers, got {shown(labels)}")
    if precomputed_lse is not None:
        check_shape("precomputed_lse", precomputed_lse, logits.shape[:1], logits.device)


def _lse(scores: Tensor, given: Tensor | None) -> Tensor:
    """A given LSE keeps its value, and passes its gradient to the scores as the true one would."""
    if given is None:
        return scores.logsumexp(1)
    given = given.detach().to(scores.dtype)
    total = (scores - given[:, None]).exp().sum(1)
    return given + (total - total.detach())


def _over_all_ranks(
    lse: Tensor, target: Tensor, own_classes: int, group: Group
) -> tuple[Tensor, Tensor]:
    """Each rank fills its own slot of a table, so that one sum gathers them all."""
    table = lse.new_zeros(dist.get_world_size(group), 3, len(lse))
    table[dist.get_rank(group)] = torch.stack([lse, target, torch.full_like(lse, own_classes)])
    lses, targets, classes = summed(table, group, sequence_parallel=False).unbind(1)
    check_all(classes == own_classes, "every rank of process_group must hold equally many classes")
    return lses.logsumexp(0), targets.sum(0)
