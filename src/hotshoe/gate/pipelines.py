"""The two sides of `hotshoe gate`: one diffusers pipeline, stock and attached."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotshoe.core.causes import error_line
from hotshoe.core.errors import HotshoeError, InputError, Reason, UnavailableError
from hotshoe.core.paths import user_path
from hotshoe.gate.kernels import Expect, expect_of
from hotshoe.gate.sides import Output
from hotshoe.integrations import survey
from hotshoe.integrations.attachment import attach
from hotshoe.observe.expectation import single_name
from hotshoe.observe.kernels import SDPA

# These are chosen with `sdpa_kernel`, which reaches every module. diffusers' backends do not.
_TORCH_KERNELS = {
    SDPA: None,
    "torch-flash": SDPBackend.FLASH_ATTENTION,
    "torch-cudnn": SDPBackend.CUDNN_ATTENTION,
    "torch-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_DIFFUSERS_NAMES = {
    **dict.fromkeys(_TORCH_KERNELS, "native"),
    "torch-flex": "flex",
    **dict.fromkeys(("fa2", "fa2-standalone"), "flash"),
    **dict.fromkeys(("fa3", "fa3-standalone"), "_flash_3"),
    "fa2-hub": "flash_hub",
    "fa3-hub": "_flash_3_hub",
    "fa4-hub": "flash_4_hub",
}
# Of diffusers' FlashAttention backends, only these take a mask.
_VARLEN_NAMES = ("flash_varlen", "_flash_varlen_3", "flash_varlen_hub", "_flash_3_varlen_hub")
_INDEX = "model_index.json"
# The gate sets these arguments of a pipeline, or relies on their defaults.
_RESERVED_ARGUMENTS = ("generator", "output_type", "return_dict", "callback_on_step_end")


def stock_name(against: str) -> str:
    """Return diffusers' name for the kernel."""
    name = single_name(against)
    if name not in _DIFFUSERS_NAMES:
        raise InputError(
            f"diffusers has no kernel {name}, so name the stock side's with --against: "
            f"one of {', '.join(_DIFFUSERS_NAMES)}; torch-flash runs on a CPU too"
        )
    return against.lower() if against.lower() in _VARLEN_NAMES else _DIFFUSERS_NAMES[name]


def load(model: str, dtype: str, device: str) -> Any:
    _require("diffusers")
    import diffusers
    from huggingface_hub import hf_hub_download

    folder = user_path(model)
    is_path = folder.exists() or folder.is_absolute() or model.startswith(".")
    if is_path and not (folder / _INDEX).is_file():
        raise InputError(f"{model} is not a pipeline's folder, which would hold {_INDEX}")
    loader: Any = diffusers.DiffusionPipeline
    spelling = "dtype" if Version(diffusers.__version__).release >= (0, 43) else "torch_dtype"
    try:
        index = folder / _INDEX if is_path else Path(hf_hub_download(model, _INDEX))
        parts = json.loads(index.read_bytes()).values()
        if any(isinstance(part, list) and "transformers" in part for part in parts):
            _require("transformers")  # without it, diffusers raises a bare AttributeError
        pipeline = loader.from_pretrained(
            str(folder) if is_path else model,
            **{spelling: getattr(torch, dtype)},
            low_cpu_mem_usage=find_spec("accelerate") is not None,
        ).to(device)
    except HotshoeError:
        raise
    except Exception as error:
        raise InputError(f"{model} cannot be loaded: {error_line(error)}") from error
    pipeline.set_progress_bar_config(disable=not sys.stderr.isatty(), leave=False)
    return pipeline


class Sides:
    """A pipeline's two functions of a seed: `stock` runs `against`, and `attached` runs `backend`.

    With `against=None`, the stock side runs whatever diffusers chooses. `skip` lists components
    that stay on torch's SDPA on both sides. With `prompted`, the functions also take a prompt.
    Without `runs_stock`, `against` is a baseline's kernel, which diffusers need not have.
    """

    def __init__(
        self,
        pipeline: Any,
        backend: str,
        against: str | None,
        arguments: Mapping[str, object],
        skip: Sequence[str] = (),
        prompted: bool = False,
        latents_only: bool = False,
        runs_stock: bool = True,
    ) -> None:
        self._pipeline, self._backend, self._skip = pipeline, backend, skip
        self._against, self._latents_only = against, latents_only
        self._parameters = inspect.signature(pipeline.__call__).parameters
        self._check_arguments([*arguments, *(["prompt"] if prompted else [])])
        self._arguments = dict(arguments)
        with attach(pipeline, backend, skip=skip) as attachment:  # to fail before the first run
            served = attachment.backends
        parts = {name: it for name, it in pipeline.components.items() if isinstance(it, nn.Module)}
        everything = (entry for name, part in parts.items() for entry in survey.walk(part, name))
        self._modules = {path: module for path, module in everything if path in served}
        if runs_stock and against is not None:
            self._check_stock_side(against)

    @property
    def expect(self) -> Expect:
        against = None if self._against is None else single_name(self._against)
        return expect_of(against, single_name(self._backend), self._skip)

    def stock(self, seed: int, prompt: str | None = None) -> Output:
        with contextlib.ExitStack() as hooks:
            if self._against is not None:
                kernel = partial(_stock_kernel, self._against)
                for module in self._modules.values():
                    hooks.enter_context(_around(module, kernel))
            return self._generate(seed, prompt, "stock")

    def attached(self, seed: int, prompt: str | None = None) -> Output:
        with attach(self._pipeline, self._backend, skip=self._skip):
            return self._generate(seed, prompt, "attached")

    def _check_stock_side(self, against: str) -> None:
        """Refuse a stock kernel that diffusers cannot load, or would not use in every module."""
        unreached = [path for path, module in self._modules.items() if not _uses_dispatcher(module)]
        if unreached and single_name(against) not in _TORCH_KERNELS:
            parts = list(dict.fromkeys(path.partition(".")[0] for path in unreached))
            fix = "name --against torch-flash or torch-sdpa"
            if any(path.partition(".")[0] not in parts for path in self._modules):
                fix = f"declare that with {' '.join(f'--skip {it}' for it in parts)}, or {fix}"
            raise InputError(
                f"stock diffusers leaves {', '.join(parts)} on torch's SDPA, "
                f"not on {single_name(against)}: {fix}"
            )
        try:
            with _stock_kernel(against):
                pass
        except Exception as error:
            fix = "`hotshoe doctor` may say why; or name another kernel with --against"
            reason = Reason("import-failed", error_line(error), fix)
            raise UnavailableError(
                f"diffusers cannot load {stock_name(against)}", [reason]
            ) from error

    def _check_arguments(self, names: Sequence[str]) -> None:
        kind = type(self._pipeline).__name__
        if "generator" not in self._parameters:
            raise InputError(f"{kind} takes no generator, so it cannot be given a seed")
        taken = [name for name in self._parameters if name not in (*_RESERVED_ARGUMENTS, "kwargs")]
        if "output_type" in names:
            raise InputError("the gate sets output_type itself: for latents, use --latents-only")
        for name in names:
            if name not in taken:
                raise InputError(f"{kind} cannot be given {name}; it takes {', '.join(taken)}")
        if "prompt" in taken and not {"prompt", "prompt_embeds"} & set(names):
            raise InputError(f"{kind} needs --prompt")
        if names.count("prompt") > 1:
            raise InputError("give the prompt with --prompt or with --arg, and not with both")
        if self._latents_only and "output_type" not in self._parameters:
            raise InputError(f"{kind} takes no output_type, so it cannot be asked for latents")

    def _generate(self, seed: int, prompt: str | None, side: str) -> Output:
        last: dict[str, Any] = {}

        def keep(pipeline: object, step: int, time: object, tensors: dict[str, Any]) -> object:
            last["latents"] = tensors.get("latents")
            return tensors

        generator = torch.Generator().manual_seed(seed)
        # Ask for tensors, since a PIL image shows NaN as black, and NumPy has no bfloat16.
        form = "latent" if self._latents_only else "pt"
        own = dict(output_type=form, generator=generator, callback_on_step_end=keep, prompt=prompt)
        given = {
            name: it for name, it in own.items() if name in self._parameters and it is not None
        }
        try:
            result = self._pipeline(**self._arguments, **given)
        except HotshoeError:
            raise
        except Exception as error:
            raise InputError(f"the {side} pipeline raised {error_line(error)}") from error
        if self._latents_only:
            return Output(latents=result[0])
        return Output(result[0], last.get("latents"))


@contextlib.contextmanager
def _stock_kernel(against: str) -> Iterator[None]:
    from diffusers.models.attention_dispatch import attention_backend

    kernel = _TORCH_KERNELS.get(single_name(against))
    only = contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel)
    with attention_backend(stock_name(against)), only:
        yield


def _require(package: str) -> None:
    if find_spec(package) is None:
        fix = f"pip install 'hotshoe[gate,{package}]'"
        reason = Reason("not-installed", f"there is no module {package}", fix)
        raise UnavailableError("hotshoe gate cannot run here", [reason])


def _uses_dispatcher(module: nn.Module) -> bool:
    """Whether the module obeys diffusers' choice of an attention backend."""
    kind: type = type(module.processor if survey.has_processor(module) else module)
    return survey.DISPATCH in survey.names_in_class(kind)


@contextlib.contextmanager
def _around(
    module: nn.Module, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    """During the block, run each forward pass of `module` in a new `context()`."""
    entered = contextlib.ExitStack()
    with (
        module.register_forward_pre_hook(lambda *_: entered.enter_context(context())),
        module.register_forward_hook(lambda *_: entered.close(), always_call=True),
    ):
        yield
