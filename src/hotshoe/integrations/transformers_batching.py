"""The manager of transformers' continuous batching, which knows only its own attentions.

It generates on a thread of its own, and only logs what is raised there. So a short trial runs on
the caller's thread first, and the caller's `use` and `record` are carried over.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching import continuous_api, initialization

from hotshoe.core.errors import FallbackWarning, HotshoeError, UnsupportedError
from hotshoe.integrations.patches import private_interface
from hotshoe.integrations.refusals import refusal
from hotshoe.integrations.transformers_masks import NAMES
from hotshoe.integrations.transformers_steps import NEW_MANAGER, TRIAL, Trial
from hotshoe.providers.loading import is_older

_Manager: Any = continuous_api.ContinuousBatchingManager


class _OurManager(_Manager):  # type: ignore[misc]
    """The class that a manager gets if its model is on hotshoe. It may outlive the attachment."""

    _callers_context: contextvars.Context
    _refusal: HotshoeError | None = None

    def switch_to_cb_friendly_attn(self, model: Any, *args: Any, **kwargs: Any) -> None:
        _check_still_ours(model)

    def warmup(self) -> None:
        _try_steps(self)
        super().warmup()

    def start(self) -> None:
        if not self.is_running():
            _try_steps(self)
            self._callers_context = contextvars.copy_context()
        super().start()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        super().stop(*args, **kwargs)
        error, self._refusal = self._refusal, None
        if error is not None:
            raise error

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        self._callers_context.run(super()._run_generation_loop, *args, **kwargs)

    def _generation_step(self) -> None:
        try:
            super()._generation_step()
        finally:  # before the step's tokens go out
            _check_still_ours(self.model)

    def _handle_critical_error(self, error: Exception, *args: Any, **kwargs: Any) -> None:
        if isinstance(error, HotshoeError):
            self._refusal = error
        super()._handle_critical_error(error, *args, **kwargs)


def _is_ours(config: Any) -> bool:
    return config.get_text_config()._attn_implementation in NAMES


def _check_still_ours(model: Any) -> None:
    if not _is_ours(model.config):
        message = "this manager was made for hotshoe, and builds no masks for the detached model"
        raise refusal("unsupported-module", message, NEW_MANAGER)


def _try_steps(manager: Any) -> None:
    """Raise what a step would. If pages cannot be used, transformers gathers the keys."""
    _check_still_ours(manager.model)
    config, device = manager.continuous_batching_config, manager.model.device
    if any(
        it and it.fullgraph for it in (config.varlen_compile_config, config.decode_compile_config)
    ):
        message = "attention runs outside the graph in a compiled step of continuous batching"
        raise refusal("unsupported-module", message, "set fullgraph=False in the compile configs")

    def providers_of_step(tokens: int, **more: Any) -> set[str]:
        positions = torch.arange(tokens, device=device)[None]
        offsets = torch.tensor([0, tokens], dtype=torch.int32, device=device)
        more["cache"] = more[TRIAL] = trial = Trial(config.page_size)
        with torch.no_grad():
            manager.model(
                input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False,
                cu_seq_lens_q=offsets, cu_seq_lens_k=offsets.clone(), max_length_q=tokens,
                max_length_k=tokens, is_causal=True, write_index=[], **more,
            )  # fmt: skip
        return trial.providers

    for_packs = providers_of_step(2)
    if not config.max_blocks_per_request:
        return
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            is_paged = "reference" not in providers_of_step(1, block_table=table) - for_packs
    except UnsupportedError:
        if manager.batch_processor is not None:  # its cache is laid out for pages already
            raise
        is_paged = False
    if not is_paged and manager.batch_processor is None:
        config.max_blocks_per_request = 0


def _adopting(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model.config) and manager.batch_processor is None:
            bases = (_OurManager,) if type(manager) is _Manager else (type(manager), _OurManager)
            manager.__class__ = type(type(manager).__name__, bases, {})
        else:
            _refuse_a_stock_manager(model)
            stock(manager, model, *args, **kwargs)

    return switch


def _refusing_strangers(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def start(manager: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(manager, _OurManager):
            _refuse_a_stock_manager(manager.model)
        stock(manager, *args, **kwargs)

    return start


def _refuse_a_stock_manager(model: Any) -> None:
    if _is_ours(model.config):
        raise refusal("unsupported-module", "the manager is older than attach", NEW_MANAGER)
    config = getattr(model.get_decoder(), "config", None) if hasattr(model, "get_decoder") else None
    if config is not None and _is_ours(config):
        message = "the decoder is attached, and not the model that runs continuous batching"
        raise refusal("unsupported-module", message, "attach the whole model")


def _allowing_tables(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def ensure(config: Any, *args: Any, **kwargs: Any) -> None:
        with private_interface("transformers"):
            names: Any = initialization
            kinds = names.group_layers_by_attn_type(config) if _is_ours(config) else ()
            takes_tables = [names.ATTN_TYPE_TO_ALLOCATOR[it].supports_block_table for it in kinds]
        if not (takes_tables and all(takes_tables)):
            stock(config, *args, **kwargs)

    return ensure


def _refusing(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def make(manager: object, model: Any, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model.config):
            message = "hotshoe does not know this transformers release's continuous batching"
            raise refusal("unsupported-module", message, "install transformers 5.27, or detach")
        stock(manager, model, *args, **kwargs)

    return make


def wrappings() -> tuple[tuple[Any, str, Callable[..., Any]], ...]:
    """Continuous batching changes often, and a model must attach even where it has."""
    overridden = [name for name, it in vars(_OurManager).items() if callable(it)]
    if (
        is_older(transformers.__version__, "5.27")  # attention had to update the cache then
        or not all(hasattr(_Manager, name) for name in overridden)
        or not hasattr(initialization, "ensure_block_table_is_available")
    ):
        return ((_Manager, "__init__", _refusing),)
    return (
        (_Manager, "switch_to_cb_friendly_attn", _adopting),
        (_Manager, "start", _refusing_strangers),
        (initialization, "ensure_block_table_is_available", _allowing_tables),
    )
