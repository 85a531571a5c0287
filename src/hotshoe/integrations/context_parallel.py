"""diffusers' context parallelism: it splits the tokens, and hotshoe attends across its mesh.

diffusers' own ring is not used, because it applies a rank's mask to every other rank's keys.
"""

from typing import Any

from torch import Tensor

from hotshoe.core.call import Call, checked_call
from hotshoe.core.validation import checked_flag
from hotshoe.distributed.attend import attend
from hotshoe.distributed.job import Job
from hotshoe.integrations.refusals import private_interface, refuse_dropout, unsupported
from hotshoe.integrations.sdpa import split_mask
from hotshoe.integrations.sites import Site

_STOCK = "run the model without context parallelism, or attach with skip=[...] for these modules"


def splits_tokens(parallel_config: Any) -> bool:
    """Under tensor parallelism alone, each rank has every token of its own heads."""
    with private_interface("diffusers"):
        return parallel_config is not None and parallel_config.context_parallel_config is not None


def across_ranks(
    site: Site,
    parallel_config: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    return_lse: bool,
) -> Any:
    """`out`, or `(out, lse)` with `lse` as (B, L, H), for this rank's queries."""

    def job() -> Job:
        refuse_dropout(dropout_p)
        if checked_flag("is_causal", is_causal):
            problem = "it is causal, and diffusers does not say where a rank's tokens lie"
            raise unsupported("context-parallel", problem, _STOCK)
        call = checked_call(q, k, v, softmax_scale=scale, return_lse=return_lse)
        return Job(call if attn_mask is None else _masked(call, attn_mask))

    with private_interface("diffusers"):
        mesh = parallel_config.context_parallel_config._mesh
    if mesh is None:
        problem = "its context-parallel config has no device mesh yet"
        raise unsupported("context-parallel", problem, "call model.enable_parallelism(config=...)")
    result = attend(job, mesh, site.backend, as_ring=True, module=site.path)
    return (result[0], result[1].mT) if return_lse else result


def _masked(call: Call, attn_mask: Tensor) -> Call:
    """A mask can travel with the keys if it is about this rank's keys and nothing else."""
    (batch, keys), heads = call.k.shape[:2], call.q.shape[2]
    if attn_mask.shape == (batch, keys):
        attn_mask = attn_mask[:, None, None]
    rows, columns = (1, 1, *attn_mask.shape)[-2:]
    key_mask, mask = split_mask(attn_mask, batch, keys)
    if key_mask is None and (rows != 1 or columns != keys or attn_mask.requires_grad):
        problem = (
            f"across ranks a mask must be a constant of shape (..., 1, {keys}), over this rank's "
            f"own keys, and it is {tuple(attn_mask.shape)}"
        )
        raise unsupported("context-parallel", problem, _STOCK)
    checked = checked_call(call.q, call.k, call.v, key_mask=key_mask, mask=mask)
    mask = None if checked.mask is None else checked.mask.expand(batch, heads, 1, keys)
    return call._replace(key_mask=checked.key_mask, mask=mask)
