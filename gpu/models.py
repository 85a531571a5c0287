"""Small models with random weights, attached and compared with stock."""

from typing import Any

import torch
from torch import Tensor, nn

from gpu.calls import graph_class, with_receipts
from hotshoe.bench.models import Forward, Pair, Workload, host_library, paired
from hotshoe.core.devices import synchronize
from hotshoe.core.errors import ConformanceError, UnavailableError, UnsupportedError
from hotshoe.verify.results import Finding

_DTYPE = "bfloat16"
_TOLERANCE = 3e-2  # relative to the output's norm; tighter than `bench`'s, for only two layers


def attached(backend: str, device: str, case: str) -> Finding:
    return compared(backend, device, *MODELS[case])[0]


def compared(
    backend: str, device: str, library: str, workload: Workload
) -> tuple[Finding, Pair | None]:
    """How the attached model compares with stock, and the two of them if it is right."""
    try:
        host_library(library)
    except UnavailableError as error:
        return Finding("skipped", error.reasons[0].message), None
    try:
        pair = paired(workload, _DTYPE, backend, device)
    except (UnsupportedError, ConformanceError) as error:
        detail = "; ".join(reason.message for reason in error.reasons)
        return Finding("refused" if isinstance(error, UnsupportedError) else "wrong", detail), None
    data = {"difference": pair.difference, "tolerance": _TOLERANCE + pair.allowance}
    if not pair.difference <= data["tolerance"]:
        detail = f"the output is off by {pair.difference:.2g} of stock's norm"
        return Finding("wrong", detail, data), None
    return with_receipts(Finding("passed", data=data), backend, pair.receipts), pair


def _sharpened(model: nn.Module, factor: float, *endings: str) -> nn.Module:
    """Scales some weights up: with fresh ones attention is nearly a mean, which hides faults."""
    for name, parameter in model.named_parameters():
        if name.endswith(endings):
            parameter.mul_(factor)
    return model


def _multihead(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    model = nn.MultiheadAttention(256, 4, batch_first=True, dtype=dtype)
    queries, keys = torch.randn(2, 300, 256, dtype=dtype), torch.randn(2, 77, 256, dtype=dtype)
    _sharpened(model, 2, "in_proj_weight")
    return model, lambda model: model(queries, keys, keys, need_weights=False)[0]


def _llama_model(dtype: torch.dtype, layers: int = 2) -> Any:
    transformers = host_library("transformers")
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=256, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    return transformers.AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")


def _llama(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    """A batch with left padding, and then one step of decoding from its cache."""
    transformers, model = host_library("transformers"), _llama_model(dtype)
    tokens = torch.randint(512, (2, 301))
    present = torch.arange(301) >= torch.tensor([[0], [120]])

    def forward(model: Any) -> Tensor:
        cache = transformers.DynamicCache(config=model.config)  # the keyword varies by version
        prompt = model(tokens[:, :-1], present[:, :-1], None, cache)
        step = model(tokens[:, -1:], present, None, cache)
        # As few rows of the prompt as of the step, so that a fault in either shows.
        return torch.cat([prompt.last_hidden_state[:, 150:151], step.last_hidden_state])

    return _sharpened(model, 4, "q_proj.weight", "k_proj.weight"), forward


def _static_llama(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    """Two steps on a static cache. The attached model's second is replayed from a graph."""
    transformers, model = host_library("transformers"), _llama_model(dtype)
    tokens, positions = torch.randint(512, (2, 64)), torch.arange(64).expand(2, -1)
    present = torch.arange(64) >= torch.tensor([[0], [20]])

    def forward(model: Any) -> Tensor:
        cache = transformers.StaticCache(config=model.config, max_cache_len=64)

        def run(new: slice) -> Any:
            return model(tokens[:, new], present, positions[:, new], cache).last_hidden_state

        run(slice(40))
        run(slice(40, 41))  # the first-use check cannot run during a capture
        is_stock = model.config._attn_implementation == "sdpa"
        if is_stock or (kind := graph_class(str(tokens.device))) is None:
            return run(slice(41, 42))  # type: ignore[no-any-return]
        module, graph = torch.get_device_module(tokens.device), kind()
        module.set_device(tokens.device)
        with module.graph(graph):
            out: Tensor = run(slice(41, 42))
        graph.replay()
        synchronize(str(tokens.device))  # the graph must outlive the replay
        return out.clone()

    return _sharpened(model, 4, "q_proj.weight", "k_proj.weight"), forward


def padded_step(kind: str, layers: int, length: int) -> Workload:
    """A left-padded batch in "decoding", "prefill" or "training", for timing."""

    def workload(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
        model, tokens = _llama_model(dtype, layers), torch.randint(512, (4, length))
        present = torch.arange(length) >= torch.arange(4)[:, None] * (length // 5)
        cache = host_library("transformers").DynamicCache(config=model.config)
        model(tokens[:, :-1], present[:, :-1], None, cache)

        def forward(model: Any) -> Tensor:
            out: Tensor
            with torch.set_grad_enabled(kind == "training"):
                if kind == "decoding":
                    out = model(tokens[:, -1:], present, None, cache).last_hidden_state
                    cache.crop(-1)
                else:
                    out = model(tokens, present, use_cache=False).last_hidden_state[:, -1]
                if kind == "training":
                    torch.autograd.grad(out.sum(), list(model.parameters()))
            return out.detach()  # type: ignore[no-any-return]

        return model, forward

    return workload


def _flux(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    model = host_library("diffusers").FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2,
        joint_attention_dim=64, pooled_projection_dim=64,
    )  # fmt: skip
    inputs = dict(
        hidden_states=torch.randn(1, 256, 64, dtype=dtype),
        encoder_hidden_states=torch.randn(1, 77, 64, dtype=dtype),
        pooled_projections=torch.randn(1, 64, dtype=dtype),
        timestep=torch.tensor([0.5]),
        img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(16), torch.arange(16)),
        txt_ids=torch.zeros(77, 3, dtype=torch.int64),
    )
    _sharpened(model, 2, "norm_q.weight", "norm_added_q.weight")
    _sharpened(model, 200, "to_out.0.weight")
    return nn.Module.to(model, dtype), lambda model: model(**inputs).sample


MODELS: dict[str, tuple[str, Workload]] = {
    "Llama, padded, with a cache": ("transformers", _llama),
    "Llama, captured on a static cache": ("transformers", _static_llama),
    "Flux": ("diffusers", _flux),
    "MultiheadAttention": ("torch", _multihead),
}
