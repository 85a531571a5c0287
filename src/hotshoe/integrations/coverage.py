"""Which backend each attention module gets, and whether every one of them can be served."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from hotshoe import _torch
from hotshoe.core.call import DTYPE_NAMES
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.request import Request
from hotshoe.core.validation import shown
from hotshoe.integrations.survey import Found, Route
from hotshoe.selection import names, scope
from hotshoe.selection.choice import plan_for
from hotshoe.selection.names import Backend

_HEAD_SIZES = (
    "qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "dim_head",
)  # fmt: skip
_HEAD_COUNTS = ("heads", "num_heads", "n_heads", "n_head", "num_attention_heads")
_QUERY_PROJECTIONS = {
    "to_q": 1,
    "q_proj": 1,
    "q": 1,
    "query": 1,
    "to_qkv": 3,
    "qkv": 3,
    "c_attn": 3,
}


class Choices:
    """The `backend` and `skip` arguments of `attach`. The longest matching path decides."""

    def __init__(
        self,
        backend: Backend | Mapping[str, Backend] | None,
        skip: Iterable[str],
        paths: Collection[str],
    ) -> None:
        given = dict(backend) if isinstance(backend, Mapping) else {"": backend}
        if given.get("") is None:
            given[""] = scope.current_backend()
        if not isinstance(skip, Iterable):
            raise InputError(f"skip must be a list of paths, got {shown(skip)}")
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        for argument, named in (("backend", given), ("skip", self.skip)):
            for path in named:
                _check_path(argument, path, paths)
        self.backends = {path: names.spelled(name) for path, name in given.items()}
        for name in self.backends.values():
            names.parse(name)
        for path in self.skip:
            if path and path in self.backends:
                raise InputError(f"{path!r} is named in both backend and skip")

    def serves(self, path: str) -> bool:
        return _nearest(path, [*self.backends, *self.skip]) not in self.skip

    def backend(self, path: str) -> str:
        return self.backends[_nearest(path, self.backends)]


def check(model: str, found: list[Found], backends: dict[str, str], choices: Choices) -> None:
    """Raise unless each module in `backends` is within reach, and within its provider's limits."""
    if not found:
        reason = Reason(
            "unsupported-model",
            "no module calls torch's SDPA, nn.MultiheadAttention or a host's attention interface",
            "call hotshoe.attention or hotshoe.scaled_dot_product_attention in the model's code",
        )
        raise UnsupportedError(f"hotshoe found no attention in {model}", [reason])
    if not backends:
        raise InputError(f"skip={choices.skip} leaves no attention module of {model} to attach")
    out_of_reach: dict[str, list[str]] = {}
    too_wide: dict[tuple[Reason, ...], list[str]] = {}
    for one in found:
        if one.path not in backends:
            continue
        if one.route is Route.NONE:
            out_of_reach.setdefault(one.obstacle, []).append(one.path)
        elif refusals := _head_size_refusals(one.module, backends[one.path]):
            too_wide.setdefault(refusals, []).append(one.path)
    if not out_of_reach and not too_wide:
        return
    unreachable = [path for paths in out_of_reach.values() for path in paths]
    wide = [path for paths in too_wide.values() for path in paths]
    everything = [one.path for one in found]
    skipping = f"skip={[*choices.skip, *_briefly(unreachable, everything)]}"
    if len(unreachable) == len(backends):
        skipping = "use a model whose attention calls torch's SDPA: none of this one can be served"
    else:
        skipping = f"pass {skipping} to leave them as they are"
    mapping = {**choices.backends, **dict.fromkeys(_briefly(wide, everything), "auto")}
    remapping = f"pass backend={mapping}"
    if len(unreachable) + len(wide) < len(backends):
        remapping += f", or skip={[*choices.skip, *_briefly(unreachable + wide, everything)]}"
    reasons = [
        Reason("unsupported-module", f"{_listed(paths)}: {obstacle}", skipping)
        for obstacle, paths in out_of_reach.items()
    ] + [
        Reason(reason.code, f"{_listed(paths)}: {reason.message}", remapping, reason.provider)
        for refusals, paths in too_wide.items()
        for reason in refusals
    ]
    count = f"{len(unreachable) + len(wide)} of the {len(found)} attention modules of {model}"
    raise UnsupportedError(f"hotshoe cannot serve {count}, so it changed nothing", reasons)


def _head_size_refusals(module: nn.Module, backend: str) -> tuple[Reason, ...]:
    """Device and dtype are left to the call, since a model is often moved after it is attached."""
    size = _head_size(module)
    if size is None:
        return ()
    weight = next((p for p in module.parameters() if p.is_floating_point()), None)
    device = "cpu" if weight is None or weight.is_meta else str(weight.device)
    dtype = "bfloat16" if weight is None else DTYPE_NAMES.get(weight.dtype, "bfloat16")
    plan, _ = plan_for(backend, Request(device, dtype, 1, 1, size, size))
    loaded = [rs for rs in plan.rejected.values() if all(r.is_about_the_call for r in rs)]
    refusals = [[r for r in reasons if r.code == "unsupported-head-dim"] for reasons in loaded]
    if plan.provider is not None or not all(refusals):
        return ()
    return tuple(reasons[0] for reasons in refusals)


def _head_size(module: nn.Module) -> int | None:
    """None where the module does not tell; its first call is then checked like any other."""
    state = vars(module)
    for name in _HEAD_SIZES:
        if isinstance(state.get(name), int):
            return int(state[name])
    heads = next((state[name] for name in _HEAD_COUNTS if isinstance(state.get(name), int)), None)
    for name, parts in _QUERY_PROJECTIONS.items():
        projection = _torch.children(module).get(name)
        if hasattr(projection, "out_channels"):  # a VAE's convolution, which makes one head
            return int(projection.out_channels) // (parts * (heads or 1))  # type: ignore
        if heads and hasattr(projection, "out_features"):
            return int(projection.out_features) // (parts * heads)  # type: ignore
    return None


def _is_within(path: str, ancestor: str) -> bool:
    return ancestor in ("", path) or path.startswith(f"{ancestor}.")


def _nearest(path: str, ancestors: Iterable[str]) -> str:
    return max((ancestor for ancestor in ancestors if _is_within(path, ancestor)), key=len)


def _check_path(argument: str, path: object, paths: Collection[str]) -> None:
    if not isinstance(path, str):
        raise InputError(f"{argument} must name modules by their paths, got {shown(path)}")
    if path and path not in paths:
        close = difflib.get_close_matches(path[:200], paths)
        choices = close or [known for known in paths if known and "." not in known]
        raise InputError(
            f"{argument} names {shown(path)}, which is no component or module of this model; "
            f"did you mean one of {choices[:12]}?"
        )


def _briefly(paths: list[str], everything: list[str]) -> list[str]:
    """The shortest paths that cover `paths` and no other attention module."""
    others = set(everything) - set(paths)
    if not others:
        return [""] if paths else []
    taken = {ancestor for other in others for ancestor in _ancestry(other)}
    shortest = (next((a for a in _ancestry(path) if a not in taken), path) for path in paths)
    return list(dict.fromkeys(shortest))


def _ancestry(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return f"{paths[0] or 'the model'}{more}"
