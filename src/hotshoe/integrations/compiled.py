"""The parts of the integrations that compiled code runs.

A saved program names these ops, and may be loaded where no host library is installed.
"""

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.integrations import reading, refusals, survey

KEEP_STOCK = "attach with separate_documents=False to let them see each other, as stock does"


@_torch.constant
def class_computes_attention(kind: type, *children: str) -> bool:
    """`survey.examine` by the class and the children's names, which are constants of a trace."""
    return survey.route_by_names(kind, reading.names_in_class(kind), children) is not None


@torch.library.custom_op("hotshoe::refuse_model", mutates_args=())
def refuse(code: str, message: str, fix: str) -> None:
    """Raises each time the compiled code runs. Raised while tracing, an error loses its type."""
    raise refusals.unsupported(code, message, fix)


@torch.library.custom_op("hotshoe::refuse_compiled_restarts", mutates_args=())
def refuse_restarts(restarts: Tensor) -> None:
    _refuse_if(
        restarts,
        "position_ids describe packed documents, which this compiled forward cannot separate",
        f"pass use_cache=False and no attention_mask, or pass cu_seq_lens_q, or {KEEP_STOCK}",
    )


@torch.library.custom_op("hotshoe::refuse_restarts", mutates_args=())
def _refuse_restarted_positions(position_ids: Tensor, key_mask: Tensor | None) -> None:
    """Only older saved programs call this."""
    real = torch.ones_like(position_ids, dtype=torch.bool) if key_mask is None else key_mask
    refuse_restarts(((position_ids == 0).to(real.device) & real_but_the_first(real)).any())


@torch.library.custom_op("hotshoe::refuse_looking_ahead", mutates_args=())
def refuse_looking_ahead(sees_next: Tensor) -> None:
    _refuse_if(
        sees_next.any(),
        "blocks of tokens see each other, which this compiled forward took for a causal mask",
        "pass attention_mask, even if it is all ones",
    )


def real_but_the_first(real: Tensor) -> Tensor:
    return real & (real.cumsum(1) > 1)


def _refuse_if(condition: Tensor, message: str, fix: str) -> None:
    """Off the CPU this is an assertion on the device, which a CUDA graph can hold."""
    if not condition.is_cpu:
        _torch.assert_async(~condition, f"{message}: {fix}")
    elif condition:
        raise refusals.unsupported("compiled-mask", message, fix)


for _op in (refuse, refuse_restarts, _refuse_restarted_positions, refuse_looking_ahead):
    _torch.keep_in_graph(_op)
