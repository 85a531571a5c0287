"""Compare one tiny model, attached, with itself as it came."""

import dataclasses
import warnings

import pytest
import torch

import doubles
import hotshoe
import models
from architectures import of_diffusers, of_transformers

BUILDERS = {"transformers": of_transformers, "diffusers": of_diffusers}
TOLERANCE = 1e-3  # of the norm; a wrong mask gives about 0.1


@dataclasses.dataclass
class Outcome:
    host: str
    name: str
    state: str  # "served", "refused", "not built" or "fault"
    why: str = ""
    why_not_flash: str = ""
    passes: list[str] = dataclasses.field(default_factory=list)
    other_attention: list[str] = dataclasses.field(default_factory=list)


def examine(host, name):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        built = BUILDERS[host].build(name)
    except Exception as error:
        return Outcome(host, name, "not built", f"{error}"[:600])
    try:
        with hotshoe.attach(built.model, "cpu") as attachment:
            others = sorted(set(attachment.other_attention.values()))
    except hotshoe.UnsupportedError as error:
        return Outcome(host, name, "refused", error.reasons[0].message)
    outcome = Outcome(host, name, "served", other_attention=others)
    passes = _stock_passes(built)
    try:
        outcome.passes = _compare(built, passes, "cpu")
        outcome.why_not_flash = _on_flash(built, passes)
        if "training" in passes:
            _train_with_dropout(built)
    except Exception as error:
        outcome.state, outcome.why = "fault", f"{type(error).__name__}: {error}"[:600]
    return outcome


def _padded(built):
    with torch.no_grad():
        return built.forward(built.model.eval())


def _cached(built):
    with torch.no_grad():
        return built.generate(built.model.eval())


def _training(built):
    state = {name: it.clone() for name, it in built.model.named_buffers()}
    (output,) = built.forward(built.model.train())
    weights = [it for it in built.model.parameters() if it.requires_grad]
    loss = (_finite(output) * torch.randn(output.shape, generator=torch.manual_seed(1))).sum()
    gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    built.model.load_state_dict(state, strict=False)  # batch norms have learnt
    return [output.detach(), torch.cat([it.flatten() for it in gradients])]


_PASSES = {"padded": _padded, "cached": _cached, "training": _training}


def _stock_passes(built):
    """The results of the passes that the stock model can make, and repeat."""
    results = {}
    for name, run in _PASSES.items():
        try:
            first = run(built)
            if _difference(run(built), first) < TOLERANCE / 10:
                results[name] = first
        except Exception:
            continue
    return results


def _finite(tensor):
    return tensor.masked_fill(tensor < -1e30, 0.0)  # logits of tokens that are ruled out


def _difference(found, expected):
    pairs = zip(map(_finite, found), map(_finite, expected), strict=True)
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-12) for a, b in pairs]).max())


def _compare(built, passes, backend):
    """Return the passes in which attention ran, and a planted bug would have shown."""
    with hotshoe.attach(built.model, backend):
        for name, expected in passes.items():
            with hotshoe.watch() as log:
                difference = _difference(_PASSES[name](built), expected)
            assert difference < TOLERANCE, f"{name} on {backend} differs by {difference:.2g}"
            # A softmax may also pool, or give weights beside the output.
            assert {it.provider for it in log.receipts} <= {backend, "eager"}, f"{name}: {log}"
        with models.planted("output zero"):
            is_blind = (
                "padded" in passes and _difference(_padded(built), passes["padded"]) < TOLERANCE
            )
    return [] if is_blind else list(passes)


def _on_flash(built, passes):
    """Return the code with which a provider shaped as FlashAttention 2 refuses, if it does."""
    with pytest.MonkeyPatch.context() as patch:
        try:
            _compare(built, passes, doubles.install(patch, "flash", doubles.build()))
        except hotshoe.UnsupportedError as error:
            return error.reasons[0].code
    return ""


def _train_with_dropout(built):
    for module in built.model.modules():
        for name, value in vars(module).items():
            is_dropout = name == "p" if isinstance(module, torch.nn.Dropout) else "dropout" in name
            if is_dropout and type(value) is float:
                setattr(module, name, 0.1)
    with hotshoe.attach(built.model, "cpu"):
        assert all(_finite(it).isfinite().all() for it in _training(built)), (
            "not finite in training"
        )
