"""The two sides of `hotshoe gate`: one diffusers pipeline, stock and attached."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from hotshoe.gate.kernels import Expect
from hotshoe.gate.runner import Output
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

    `skip` lists components that stay on torch's SDPA on both sides.
    """

    def __init__(
        self,
        pipeline: Any,
        backend: str,
        against: str,
        arguments: Mapping[str, object],
        skip: Sequence[str] = (),
    ) -> None:
        self._pipeline, self._backend, self._skip = pipeline, backend, skip
        self._against, self._stock_name = single_name(against), stock_name(against)
        self._parameters = inspect.signature(pipeline.__call__).parameters
        self._arguments = self._checked(arguments)
        with attach(pipeline, backend, skip=skip) as attachment:  # to fail before the first run
            served = attachment.backends
        parts = {name: it for name, it in pipeline.components.items() if isinstance(it, nn.Module)}
        everything = (entry for name, part in parts.items() for entry in survey.walk(part, name))
        self._modules = {path: module for path, module in everything if path in served}
        self._check_stock_side()

    @property
    def expect(self) -> Expect:
        names = (self._against, single_name(self._backend))
        return {"": names[0] if names[0] == names[1] else names, **dict.fromkeys(self._skip, SDPA)}

    def stock(self, seed: int) -> Output:
        with contextlib.ExitStack() as hooks:
            for module in self._modules.values():
                hooks.enter_context(_around(module, self._stock_kernel))
            return self._generate(seed, "stock")

    def attached(self, seed: int) -> Output:
        with attach(self._pipeline, self._backend, skip=self._skip):
            return self._generate(seed, "attached")

    @contextlib.contextmanager
    def _stock_kernel(self) -> Iterator[None]:
        from diffusers.models.attention_dispatch import attention_backend

        kernel = _TORCH_KERNELS.get(self._against)
        only = contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel)
        with attention_backend(self._stock_name), only:
            yield

    def _check_stock_side(self) -> None:
        """Refuse a stock kernel that diffusers cannot load, or would not use in every module."""
        unreached = [path for path, module in self._modules.items() if not _uses_dispatcher(module)]
        if unreached and self._against not in _TORCH_KERNELS:
            parts = list(dict.fromkeys(path.partition(".")[0] for path in unreached))
            fix = "name --against torch-flash or torch-sdpa"
            if any(path.partition(".")[0] not in parts for path in self._modules):
                fix = f"declare that with {' '.join(f'--skip {it}' for it in parts)}, or {fix}"
            raise InputError(
                f"stock diffusers leaves {', '.join(parts)} on torch's SDPA, "
                f"not on {self._against}: {fix}"
            )
        try:
            with self._stock_kernel():
                pass
        except Exception as error:
            fix = "`hotshoe doctor` may say why; or name another kernel with --against"
            reason = Reason("import-failed", error_line(error), fix)
            raise UnavailableError(f"diffusers cannot load {self._stock_name}", [reason]) from error

    def _checked(self, arguments: Mapping[str, object]) -> dict[str, object]:
        kind = type(self._pipeline).__name__
        if "generator" not in self._parameters:
            raise InputError(f"{kind} takes no generator, so it cannot be given a seed")
        taken = [name for name in self._parameters if name not in (*_RESERVED_ARGUMENTS, "kwargs")]
        for name in arguments:
            if name not in taken:
                raise InputError(f"{kind} cannot be given {name}; it takes {', '.join(taken)}")
        if "prompt" in taken and not {"prompt", "prompt_embeds"} & arguments.keys():
            raise InputError(f"{kind} needs --prompt")
        return dict(arguments)

    def _generate(self, seed: int, side: str) -> Output:
        last: dict[str, Any] = {}

        def keep(pipeline: object, step: int, time: object, tensors: dict[str, Any]) -> object:
            last["latents"] = tensors.get("latents")
            return tensors

        generator = torch.Generator().manual_seed(seed)
        # Ask for tensors, since a PIL image shows NaN as black, and NumPy has no bfloat16.
        own = dict(output_type="pt", generator=generator, callback_on_step_end=keep)
        given = {name: it for name, it in own.items() if name in self._parameters}
        try:
            result = self._pipeline(**self._arguments, **given)
        except HotshoeError:
            raise
        except Exception as error:
            raise InputError(f"the {side} pipeline raised {error_line(error)}") from error
        return Output(result[0], last.get("latents"))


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
