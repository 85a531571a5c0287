"""What the builders of tiny models share."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

MOST_PARAMETERS = 60_000_000


@dataclass
class Tiny:
    model: torch.nn.Module
    forward: Callable  # of the model, to the tensors that its user would go on to use
    generate: Callable | None = None  # the same with a cache


class NotBuiltError(Exception):
    pass


def built(make):
    """Weights under which attention matters: many models start with some of theirs at zero."""
    with torch.device("meta"):
        size = sum(it.numel() for it in make().parameters())
    if size > MOST_PARAMETERS:
        raise NotBuiltError(f"{size} parameters")
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1 and weight.numel():
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def floats(output):
    leaves = tree_leaves(output.to_tuple() if hasattr(output, "to_tuple") else output)
    leaves = [getattr(it, "mean", it) if hasattr(it, "logvar") else it for it in leaves]
    return [it for it in leaves if isinstance(it, torch.Tensor) and it.is_floating_point()]


def first_that_runs(candidates):
    """The first `Tiny` whose stock forward pass gives finite values."""
    errors = []
    for make in candidates:
        try:
            tiny = make()
            with torch.no_grad():
                outputs = tiny.forward(tiny.model)
            if outputs and not any(it.isnan().any() for it in outputs):
                return tiny
            errors.append("no finite output")
        except Exception as error:
            errors.append(f"{type(error).__name__}: {str(error)[:150]}")
    raise NotBuiltError(" | ".join(dict.fromkeys(errors)))


def replaced(settings, sizes):
    """Each number whose name matches a pattern of `sizes` is lowered to that pattern's value."""

    def small(name, value):
        if type(value) is float and re.search("drop|jitter|mask_.*prob", name):
            return 0.0
        limit = next((it for pattern, it in sizes.items() if re.fullmatch(pattern, name)), None)
        return min(value, limit) if type(value) is int and limit is not None else value

    return {name: small(name, value) for name, value in settings.items()}
