"""The known causes of a program's failure under the stand-in.

A cause is named only on evidence from the error's own frames, since most messages have many causes.
This runs in the failed process, which may never have imported torch.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType

from hotshoe.compat._importing import NotOfferedError, generation_of
from hotshoe.compat._tracebacks import Step, chain_of, steps_of
from hotshoe.core import stand_in
from hotshoe.core.causes import CAUSES, Cause, error_line, squeeze
from hotshoe.core.environment import default_backend
from hotshoe.core.errors import Reason, RefusalError

ONLY_FA2 = "if the program can use FlashAttention 2, start it with `hotshoe run --only fa2`"
OLDER_RESULT = Reason(
    "api-changed",
    "FlashAttention 3 returns one tensor, and this code takes it apart like the older (out, lse)",
    f"{ONLY_FA2}; otherwise pass return_attn_probs=True to get the pair",
)
_WITHOUT = "if it can do without flash_attn, start it with plain `python`, or with `hotshoe watch`"

_ABOUT_SHAPES = re.compile(r"shape|size|dim|values to unpack|too many indices", re.IGNORECASE)
_BLANK = re.compile(r"\{(?!pip\})")
_BAD_CALL = re.compile(r"(\w+)\(\) (got an unexpected keyword|got multiple|missing \d|takes )")
_NO_CUDA = re.compile(
    r"Torch not compiled with CUDA enabled|Found no NVIDIA driver|No CUDA GPUs are available"
    r"|deserialize object on a CUDA device but|doesn't have NCCL built in"
    r"|ProcessGroupNCCL is only supported with GPUs|'torch._C' has no attribute '_cuda_"
    r"|Cannot initialize CUDA without ATen_cuda|PyTorch is not linked with support for cuda"
)
_ASKS_FOR_CUDA = re.compile(
    r"(?P<tensor>.+)\.is_cuda|(?P<owner>.+)\.device\.type (==|in) [(\[{]?'cuda'.*"
    r"|.*\bdevice(\.type|_type)? == 'cuda'|torch\.cuda\.(is_available\(\)|device_count\(\)( > 0)?)"
)


def cause_of(error: BaseException) -> Reason | None:
    """Return why the program failed with this error, or None if that is not known."""
    for link in chain_of(error):
        steps = steps_of(link)
        for rule in _RULES if steps else ():
            if reason := rule(link, steps):
                own = (it for it in reversed(steps) if not _is_machinery(it))
                return replace(reason, message=f"{next(own, steps[0]).place}: {reason.message}")
    return None


def _refusal(error: BaseException, steps: list[Step]) -> Reason | None:
    """Repeat a refusal of the stand-in's, since the receipts come between it and the last line."""
    if not isinstance(error, RefusalError) or not any(_is_ours(it.module) for it in steps):
        return None
    from hotshoe.providers.registry import FAMILIES
    from hotshoe.selection import names

    if (reason := next(iter(error.reasons), None)) is None or reason.provider is None:
        return reason
    backend = default_backend() or names.AUTO
    named = [it for name in names.parse(backend) for it in FAMILIES.get(name, (name,))]
    if names.AUTO in named or reason.provider not in named:
        return reason
    fix = f"start it with `hotshoe run --backend auto`, in place of {backend}; or {reason.fix}"
    return Reason(reason.code, f"{reason.provider} cannot run the call: {reason.message}", fix)


def _missing_module(error: BaseException, steps: list[Step]) -> Reason | None:
    if not isinstance(error, ModuleNotFoundError):
        return None
    # The name may be that of a distribution whose metadata was asked for.
    name = (error.wanted if isinstance(error, NotOfferedError) else error.name or "").replace(
        "-", "_"
    )
    if name == "einops":
        message = "the program needs einops, which the real flash-attn would have installed"
        return Reason("not-installed", message, "pip install einops")
    if (generation := generation_of(name)) is None:
        return None
    if name.startswith("flash_attn.cute"):
        message = f"{name} belongs to FlashAttention 4, for which there is no stand-in"
        return Reason("not-installed", message, "choose the program's FlashAttention 2 or 3 path")
    if generation not in stand_in.generations():
        message = f"the program needs {name}, which `--only` left out"
        return Reason("not-installed", message, f"drop `--only`, or give `--only {generation}`")
    message = f"the program imports {name}, which the stand-in does not offer"
    if renamed := _listed(error_line(error), "flash-attn"):
        return _reason_from(renamed)
    if generation == "fa3":
        return Reason("not-offered", message, f"{ONLY_FA2}; otherwise it needs the real package")
    return Reason("not-offered", message, f"switch off the option that needs it; or, {_WITHOUT}")


def _removed_from_transformers(error: BaseException, steps: list[Step]) -> Reason | None:
    """Code that is written for flash_attn often imports transformers' helpers for it."""
    if not isinstance(error, ImportError) or not (error.name or "").startswith("transformers"):
        return None
    cause = _listed(error_line(error), "a model's attention")
    return _reason_from(cause) if cause else None


def _older_result(error: BaseException, steps: list[Step]) -> Reason | None:
    latest = getattr(sys.modules.get("hotshoe.compat._older_fa3"), "latest", None)
    subject = ast.unparse(steps[-1].statement) if isinstance(error, AssertionError) else str(error)
    if latest is None or not _ABOUT_SHAPES.search(subject):
        return None
    if _is_unpacking(error):
        last, source = steps[-1], getattr(steps[-1].statement, "value", ast.Pass())
        is_direct = last.frame.f_code is latest.caller and last.offset == latest.use.rest.start
        if is_direct or latest.is_result(last.value_of(source)):
            return OLDER_RESULT
    if latest.shape[:1] == (1,) and _adds_a_batch(latest.caller):
        return None
    callers = [it for it in steps if it.frame.f_code is latest.caller]
    if latest.use.is_taken_apart and any(it.offset in latest.use.rest for it in callers):
        return OLDER_RESULT
    # The caller took the first item for `out`, at once or as in `out = out[0]`, and now uses it.
    named = (it.frame.f_locals.get(latest.use.name) for it in callers)
    is_taken = latest.use.is_taken_apart or any(latest.is_result(it, first_dim=1) for it in named)
    values = (value for it in steps for value in it.values())
    is_used = any(latest.is_result(it, first_dim=1) for it in values)
    return OLDER_RESULT if is_taken and is_used else None


def _older_padding(error: BaseException, steps: list[Step]) -> Reason | None:
    call = getattr(steps[-1].statement, "value", None)
    if not _is_unpacking(error) or not isinstance(call, ast.Call):
        return None
    function = _our_function(steps[-1].value_of(call.func))
    if function is None or function.__name__ != "unpad_input" or "expected 4" not in str(error):
        return None
    cause = _listed("too many values to unpack (expected 4)", None)
    return _reason_from(cause) if cause else None


def _other_signature(error: BaseException, steps: list[Step]) -> Reason | None:
    if not isinstance(error, TypeError) or not (found := _BAD_CALL.match(str(error))):
        return None
    for function in filter(None, map(_our_function, steps[-1].values())):
        if function.__name__ == found[1]:
            is_fa3 = function.__module__ == "hotshoe.compat.flash_attn_interface"
            release = "fa3-fwd 0.0.3" if is_fa3 else "flash-attn 2.8.3"
            message = f"this call of {found[1]} does not fit {release}, which the stand-in follows"
            fix = f"change the call to fit ({', '.join(inspect.signature(function).parameters)})"
            return Reason("api-changed", message, f"{ONLY_FA2}; otherwise {fix}" if is_fa3 else fix)
    return None


def _own_cuda_check(error: BaseException, steps: list[Step]) -> Reason | None:
    last = steps[-1]
    if last.module.partition(".")[0] in ("torch", "hotshoe"):
        return None
    match last.statements[-2:]:
        case [*_, ast.Assert(test=test)] if isinstance(error, AssertionError):
            demands = _cuda_conditions(test, must_hold=True)
        case [ast.If(test=test, body=body), ast.Raise() as raised]:
            demands = _cuda_conditions(test, must_hold=raised not in body)
        case _:
            return None
    if not any(_is_unmet(it, last) for it in demands):
        return None
    message = "the program's own check demands CUDA, and the stand-in changes no device"
    return Reason(
        "no-cuda-device", message, f"run it on a GPU, or remove that check; or, {_WITHOUT}"
    )


def _host_wants_a_gpu(error: BaseException, steps: list[Step]) -> Reason | None:
    if not steps[-1].module.startswith("transformers."):
        return None
    if not _listed(error_line(error), "flash-attn", "no-cuda-device"):
        return None
    message = "transformers itself demands a GPU for FlashAttention"
    fix = "load the model with attn_implementation='sdpa', then call `hotshoe.attach(model)`"
    return Reason("no-cuda-device", message, fix)


def _use_of_cuda(error: BaseException, steps: list[Step]) -> Reason | None:
    if not _NO_CUDA.search(str(error).partition("\n")[0]):
        return None
    message = "the program itself uses CUDA, which this torch or this machine lacks"
    fix = "run it on a GPU, or set its device to the CPU; the stand-in changes no device"
    return Reason("no-cuda-device", message, fix)


_RULES = (
    *(_refusal, _missing_module, _removed_from_transformers, _other_signature, _older_padding),
    *(_host_wants_a_gpu, _own_cuda_check, _use_of_cuda, _older_result),
)


def _listed(text: str, owner: str | None, code: str = "api-changed") -> Cause | None:
    """Look an error up in the table of causes, once its frames have shown whose it is."""
    causes = (it for it in CAUSES if (it.code, it.owner) == (code, owner))
    # Any other blank in a fix takes doctor's knowledge of the machine.
    causes = (it for it in causes if code != "api-changed" or not _BLANK.search(it.ways[""]))
    message = squeeze(text)
    return next((it for it in causes if any(e.search(message) for e in it.expressions)), None)


def _reason_from(cause: Cause) -> Reason:
    return Reason(cause.code, cause.meaning, cause.ways[""].format(pip="pip"))


def _is_ours(module: str) -> bool:
    return module.startswith("hotshoe.compat.")


def _is_machinery(step: Step) -> bool:
    return step.module.partition(".")[0] in ("hotshoe", "torch", "einops", "importlib", "runpy")


def _our_function(value: object) -> Callable[..., object] | None:
    function = value.func if isinstance(value, functools.partial) else value
    return (
        function if inspect.isfunction(function) and _is_ours(function.__module__ or "") else None
    )


def _is_unpacking(error: BaseException) -> bool:
    return isinstance(error, ValueError) and "values to unpack" in str(error)


def _adds_a_batch(code: CodeType) -> bool:
    """Code that gives its inputs a batch of one is right to take it off the result again."""
    lines = {linecache.getline(code.co_filename, line or 0) for _, _, line in code.co_lines()}
    return any("squeeze" in it or "[None" in it for it in lines)


def _cuda_conditions(test: ast.expr, must_hold: bool) -> Iterator[re.Match[str]]:
    """The parts of a test that ask for CUDA, if the program goes on only when it is `must_hold`."""
    match test:
        case ast.BoolOp(values=parts):
            for part in parts:
                yield from _cuda_conditions(part, must_hold)
        case ast.Call(func=ast.Name(id="all"), args=[ast.GeneratorExp() | ast.ListComp() as each]):
            yield from _cuda_conditions(each.elt, must_hold)
        case ast.UnaryOp(op=ast.Not(), operand=part):
            yield from _cuda_conditions(part, not must_hold)
        case ast.Compare(left=left, ops=[ast.NotEq() | ast.NotIn() as op], comparators=right):
            opposite = ast.Eq() if isinstance(op, ast.NotEq) else ast.In()
            yield from _cuda_conditions(ast.Compare(left, [opposite], right), not must_hold)
        case _ if must_hold and (found := _ASKS_FOR_CUDA.fullmatch(ast.unparse(test))):
            yield found


def _is_unmet(demand: re.Match[str], step: Step) -> bool:
    """Another part of the same test may be the one that failed."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    subject = step.value_of(ast.parse(demand["tensor"] or demand["owner"] or "0", mode="eval").body)
    if isinstance(subject, torch.Tensor):
        return not subject.is_cuda and f"'{subject.device.type}'" not in demand[0]
    return not torch.cuda.is_available() and "'cpu'" not in demand[0]
