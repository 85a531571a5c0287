"""How the integrations refuse a call, in eager code and in compiled code.

Saved programs name the ops that are defined here, and may be loaded without any host library.
"""

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core.errors import Reason, UnsupportedError

KEEP_STOCK = "attach with separate_documents=False to let them see each other, as stock does"


def refusal(code: str, message: str, fix: str) -> UnsupportedError:
    reason = Reason(code, message, fix)
    return UnsupportedError("hotshoe cannot serve this attention call", [reason])


def refuse(code: str, message: str, fix: str) -> None:
    """Raise a `refusal`. While torch.compile traces, this returns, and the compiled code raises."""
    if not torch.compiler.is_compiling():
        raise refusal(code, message, fix)
    _refuse_when_run(code, message, fix)


@torch.library.custom_op("hotshoe::refuse_model", mutates_args=())
def _refuse_when_run(code: str, message: str, fix: str) -> None:
    """An op raises the error, because one that is raised while tracing loses its type."""
    raise refusal(code, message, fix)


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


@torch.library.custom_op("hotshoe::refuse_mask", mutates_args=())
def refuse_mask(is_other: Tensor, is_bool: bool) -> None:
    _refuse_if(
        is_other,
        "the model's attention mask does more than hide padding, and the provider takes no mask",
        "attach the model with backend='auto'",
        "unsupported-bool-mask" if is_bool else "unsupported-float-mask",
    )


def real_but_the_first(real: Tensor) -> Tensor:
    """Return the (B, L) mask of real tokens, with the first real token of each row cleared."""
    return real & (real.cumsum(1) > 1)


def _refuse_if(
    condition: Tensor, message: str, fix: str, code: str = "unsupported-compiled-mask"
) -> None:
    """On an accelerator this asserts on the device, so that a CUDA graph can hold it."""
    if not condition.is_cpu:
        _torch.assert_async(~condition, f"{message}: {fix}")
    elif condition:
        raise refusal(code, message, fix)


for _op in (
    _refuse_when_run, refuse_restarts, _refuse_restarted_positions, refuse_looking_ahead,
    refuse_mask,
):  # fmt: skip
    _torch.keep_in_graph(_op)
