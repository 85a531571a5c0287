"""A FlashAttention-shaped module as a kernel."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotshoe.core import modes, stand_in, visibility
from hotshoe.core.call import Call, Forward, Gradients, Result
from hotshoe.core.capabilities import not_with, unsupported
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.core.host import Host, detect_host
from hotshoe.core.options import ANOTHER_PROVIDER, NO_WINDOW, features
from hotshoe.core.padding import Spans
from hotshoe.core.request import Hints, Request
from hotshoe.providers import foreign
from hotshoe.providers.flash import backward, batches, packs, paged
from hotshoe.providers.flash.dialect import Dialect
from hotshoe.providers.flash.functions import Function
from hotshoe.providers.flash.launch import Launch
from hotshoe.providers.flash.sparse import SparseLaunch
from hotshoe.providers.gradients import dropped_lse_gradient, sink_gradient
from hotshoe.providers.loading import DENSE, VARLEN, unavailable

_NATIVE_TO_SDPA = features("gqa causal gradients dropout")


class FlashKernel(foreign.ForeignKernel):
    """The kernel of a module that has `flash_attn_func`, `flash_attn_varlen_func` or both.

    Its signatures say how options are spelled, and `dialect` says what they cannot.
    Raises `UnavailableError` if it has neither function in a form that can be called.
    """

    def __init__(self, module: object, dialect: Dialect, build: str) -> None:
        self.build = build
        self.module, self.dialect = module, dialect
        self.lse_gradient = dialect.lse_gradient
        dense = getattr(module, DENSE, None) if dialect.dense else None
        varlen = getattr(module, VARLEN, None) if dialect.varlen else None
        if str(getattr(dense or varlen, "__module__", "")).startswith("hotshoe.compat."):
            raise stand_in.not_a_provider_error()
        self._dense = Function(dense, False, dict(dialect.fixed)) if callable(dense) else None
        self._varlen = Function(varlen, True, dict(dialect.fixed)) if callable(varlen) else None
        self._backward = backward.find(module, varlen) if callable(varlen) else None
        self._paged = self._varlen  # the function that takes a block table, if one does
        if self._varlen is not None and self._varlen.table is None:
            self._paged = _cache_function(module, dialect)
        functions = [it for it in (self._dense, self._varlen) if it is not None]
        if not functions:
            fix = "name the module that defines them"
            raise unavailable(Reason("api-changed", f"{build} has no {DENSE} or {VARLEN}", fix))

        lacks = set(frozenset.intersection(*(function.lacks for function in functions)))
        if self._varlen is None:
            lacks |= {"packed", "key_mask", "paged"}
        if self._backward is None:
            lacks.add("external_backward")
        if self._dense is None or dialect.tile is None:
            lacks.add("block_mask")
        declared = dialect.capabilities
        self.capabilities = replace(
            declared,
            features=declared.features - lacks,
            rules=(*declared.rules, self._signature_rule, _masked_backward_rule, *_ALIBI_RULES),
        )

    def plan(self, call: Call, spans: Spans | None) -> Forward:
        warns = not torch.compiler.is_compiling() and modes.warns_of_nondeterminism()
        attend = self._plan(packs.simplified(call), spans)
        if warns and call.needs_gradients() and not call.deterministic:
            return functools.partial(self._warning_of_nondeterminism, attend)
        return attend

    def _plan(self, call: Call, spans: Spans | None) -> Forward:
        if call.block_mask is not None:
            return self._sparse_launch(call)
        if call.is_paged() and not call.page_size():
            launch = self._launch(paged.as_pack(call, self.dialect))
            return lambda call: launch(paged.as_pack(call, self.dialect))
        if call.packing is not None:
            return self._launch(call)
        hides_nothing = spans is not None and all(it == (0, call.k.shape[1]) for it in spans)
        if call.key_mask is not None and not hides_nothing:
            return batches.with_mask(call, spans, self.dialect, self._launch)
        if not self._stays_dense(call):
            return batches.without_mask(call, self.dialect, self._launch)
        needs_mending = (
            call.return_lse or call.needs_gradients() or not self.dialect.zeroes_empty_rows
        )
        if needs_mending and visibility.may_have_empty_rows(call):
            return self._without_empty_rows(call)
        return self._launch(call)

    def _launch(self, call: Call) -> Launch:
        function = self._dense
        if call.packing is not None:
            call = packs.with_safe_bounds(call)
            function = self._paged if call.is_paged() else self._varlen
        assert function is not None
        asks_for_splits = self._asks_for_splits(call)
        return Launch(function, call, self.build, self.dialect.zeroes_empty_rows, asks_for_splits)

    def _sparse_launch(self, call: Call) -> SparseLaunch:
        assert self._dense is not None
        assert self.dialect.tile is not None
        tile = self.dialect.tile(call.request(), detect_host(str(call.q.device)))
        return SparseLaunch(self._dense, call, self.build, self._asks_for_splits(call), tile)

    def _without_empty_rows(self, call: Call) -> Forward:
        """The queries of a dense call that see no key come first, and never reach the kernel."""
        empty = call.q.shape[1] - call.k.shape[1] - call.band()[1]
        launch = self._launch(call._replace(q=call.q[:, empty:]))

        def forward(call: Call) -> Result:
            out, lse = launch(call._replace(q=call.q[:, empty:]))
            if lse is not None:
                is_empty = torch.arange(call.q.shape[1], device=lse.device) < empty
                lse = foreign.with_empty_rows(call, pad(lse, (empty, 0)), is_empty)
            return pad(out, (0, 0, 0, 0, empty, 0)), lse

        return forward

    def bare_call(self, call: Call, spans: Spans | None = None) -> Callable[[], object] | None:
        plan = None if foreign.is_empty(call) else self._plan(packs.simplified(call), spans)
        return plan.bound(call) if isinstance(plan, (Launch, batches.AsPack)) else None

    def uses_spans(self, request: Request) -> bool:
        return True

    def needs_op(self, call: Call) -> bool:
        if super().needs_op(call):
            return True
        if modes.has_values(call.q):
            return False
        # FlashAttention 3 splits no keys in traced code.
        would_split = self.dialect.splits_when_asked and call.has_few_queries(
            torch.compiler.is_compiling()
        )
        return not self._is_traceable(call.dropout_p) or would_split

    def _is_traceable(self, dropout_p: float) -> bool:
        return self.dialect.traceable and (self.dialect.has_random_ops or not dropout_p)

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        if request.gradients:  # inside an op, backward repeats the forward pass
            repeats = hints.is_compiled and not self._is_traceable(request.dropout_p)
            return not (repeats and request.features <= _NATIVE_TO_SDPA)
        # With few queries, a kernel that does not split the keys leaves most of a GPU idle.
        if not hints.few_queries:
            return True
        # And a mask that is not known to be padding would have the whole cache copied.
        return self._splits_keys(request, host) and (hints.is_padded or not request.key_mask)

    def _splits_keys(self, request: Request, host: Host) -> bool:
        takes_splits = any(it is not None and it.takes_splits for it in (self._dense, self._varlen))
        if takes_splits and request.deterministic:
            return False
        is_made_a_pack = request.paged or (self._dense is None and not request.packed)
        has_gaps = request.key_mask or (is_made_a_pack and not request.page_size)
        if has_gaps and not (self.dialect.splits_with_fillers or self.dialect.takes_seqused):
            return False
        can_be_asked = takes_splits or not self.dialect.splits_when_asked
        return can_be_asked and self.dialect.splits_keys(host)

    def value_dependent_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        may_refuse = _masked_under_a_band(request) and not hints.is_padded
        return (batches.UNPACKABLE,) if may_refuse else ()

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        request = call.request()
        declared = "external_backward" in self.capabilities.features
        if self._backward is None or not declared or _masked_under_a_band(request):
            return super().backward(call, out, lse, d_out)
        if d_lse is not None:
            raise dropped_lse_gradient()
        if foreign.is_empty(call):
            return foreign.FOR_EMPTY_CALLS.backward(call, out, lse, d_out)
        with torch.no_grad():
            d_sinks = None
            if call.sinks is not None:
                delta = (out.to(lse.dtype) * d_out.to(lse.dtype)).sum(-1).mT
                d_sinks = sink_gradient(call.sinks, lse, delta)
            flat, order = packs.simplified(call), None
            if call.key_mask is not None:
                flat, order = batches.hidden_first(flat)
            if call.packing is None:
                flat, lse = batches.flattened(flat), lse.transpose(0, 1).flatten(1)
            out, d_out = (foreign.aligned(t.flatten(0, -3).to(call.q.dtype)) for t in (out, d_out))
            q, k, v = (foreign.aligned(tensor) for tensor in flat[:3])
            flat = packs.with_safe_bounds(flat._replace(q=q, k=k, v=v))
            found = self._backward(flat, out, lse, d_out)
            dq, dk, dv = (d.view(t.shape) for d, t in zip(found, call[:3], strict=True))
            if order is not None:
                back = order.argsort(1)[:, :, None, None]
                dk, dv = dk.take_along_dim(back, 1), dv.take_along_dim(back, 1)
        return Gradients(dq, dk, dv, d_sinks)

    def _asks_for_splits(self, call: Call) -> bool:
        return (
            self.dialect.splits_when_asked
            and modes.has_values(call.q)
            and not call.needs_gradients()
            and self.dialect.splits_keys(detect_host(str(call.q.device)))
        )

    def _warning_of_nondeterminism(self, attend: Forward, call: Call) -> Result:
        """Warn as torch's kernels do under `use_deterministic_algorithms(True, warn_only=True)`."""
        message = (
            f"hotshoe: the backward pass of {self.build} may not be deterministic. "
            f"Pass deterministic=True, or warn_only=False to torch.use_deterministic_algorithms"
        )
        warnings.warn(message, stacklevel=1)
        return attend(call)

    def _stays_dense(self, call: Call) -> bool:
        if self._dense is None or not self._dense.serves(call):
            return False
        if self._varlen is None or not self._varlen.serves(call):
            return True
        no_backward = not self.dialect.dense_backward and call.needs_gradients()
        no_flag = call.return_lse and self._dense.lse is None and self._varlen.lse is not None
        return not (no_backward or no_flag or packs.outruns_keys(call))

    def _signature_rule(self, request: Request, host: Host) -> Iterator[Reason]:
        """One of the two functions has to take all of the call's options."""
        must_pack = request.packed or request.key_mask or request.paged
        usable = (self._varlen,) if must_pack else (self._dense, self._varlen)
        if request.block_mask:
            usable = (self._dense,)
        if request.page_size:
            usable = (self._paged,)
            if self._paged is None and "paged" in self.capabilities.features:
                yield unsupported("paged", request, "with a block_table")
        shortfalls = [list(self._shortfalls(it, request)) for it in usable if it is not None]
        yield from min(shortfalls, key=len, default=[])

    def _shortfalls(self, function: Function, request: Request) -> Iterator[Reason]:
        for feature in sorted(function.lacks & request.features & self.capabilities.features):
            yield unsupported(feature, request, "beside this call's other options")
        if request.softmax_scale is not None and not function.takes_scale:
            yield Reason(
                "unsupported-softmax-scale",
                "this provider takes no softmax_scale",
                ANOTHER_PROVIDER,
            )
        if not function.takes_deterministic:
            for backward_pass in ("gradients", "external_backward"):
                yield from not_with(backward_pass, "deterministic")(request, Host())


def _cache_function(module: object, dialect: Dialect) -> Function | None:
    """`flash_attn_with_kvcache`, if it takes a table and packed queries."""
    function = getattr(module, "flash_attn_with_kvcache", None)
    if not callable(function):
        return None
    try:
        found = Function(function, True, dict(dialect.fixed))
    except UnavailableError:
        return None
    return found if found.table is not None else None


# Packing the visible keys would change their distances, and the backward function gets no slopes.
_ALIBI_RULES = (not_with("key_mask", "alibi"), not_with("external_backward", "alibi"))


def _masked_under_a_band(request: Request) -> bool:
    return bool(request.key_mask) and (request.causal or request.window_size != NO_WINDOW)


def _masked_backward_rule(request: Request, host: Host) -> Iterator[Reason]:
    if request.external_backward and _masked_under_a_band(request):
        yield unsupported("external_backward", request, "for key_mask with causal or a window")
