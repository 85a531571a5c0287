"""FlashAttention's cross-entropy loss as a module, in plain torch."""

from torch import Tensor, nn

from hotshoe.compat._tensor_parallel import Group
from hotshoe.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown

__all__ = ["CrossEntropyLoss"]


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss`, reduced. A mean is over the rows that are not ignored."""

    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0,
        logit_scale: float = 1.0, lse_square_scale: float = 0.0, inplace_backward: bool = False,
        process_group: Group = None, return_z_loss: bool = False,
    ) -> None:  # fmt: skip
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction must be 'mean', 'sum' or 'none', got {shown(reduction)}")
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        loss, z_loss = cross_entropy_loss(
            input, target, precomputed_lse, self.label_smoothing, self.logit_scale,
            self.lse_square_scale, self.ignore_index, self.inplace_backward, self.process_group,
        )  # fmt: skip
        if self.reduction != "none":
            rows = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / rows, z_loss.sum() / rows
        return (loss, z_loss) if self.return_z_loss else loss
