"""Times whole models, as they come, with hotshoe attached, and under a watch.

The models have the published shapes and random weights, so nothing is downloaded: the time of a
forward pass does not depend on the values.
"""

import copy
import importlib
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hotshoe
from hotshoe.bench.measuring import best_times, mean_time
from hotshoe.conformance.comparison import MODEL_TOLERANCES
from hotshoe.core.errors import Reason, UnavailableError
from hotshoe.observe.stock import observer
from hotshoe.providers.registry import PROVIDERS

_WATCHED_SECONDS, _MOST_PASSES = 3.0, 32  # of one turn under a watch
_MOST_TURNS = 5

Forward = Callable[[Any], Tensor]
Workload = Callable[[torch.dtype], tuple[nn.Module, Forward]]


@dataclass(frozen=True)
class ModelTimes:
    model: str
    dtype: str
    provider: str  # from the receipts
    stock_seconds: float
    attached_seconds: float
    difference: float  # between the two outputs, relative to the stock one's norm
    watched_speed: float  # the share of its speed that the stock model keeps under a watch
    audited_speed: float  # and under one that audits
    allowance: float = 0.0  # as in `Pair`

    @property
    def is_wrong(self) -> bool:
        return not self.difference <= MODEL_TOLERANCES[self.dtype] + self.allowance


@dataclass(frozen=True)
class Pair:
    """A stock model and its attached copy, ready to run, and how their outputs compare."""

    stock: Callable[[], Tensor]
    attached: Callable[[], Tensor]
    receipts: list[hotshoe.Receipt]
    difference: float  # relative to the stock output's norm

    @property
    def allowance(self) -> float:
        """What quantising may add to `difference`: twice the error that the provider states."""
        ran = (PROVIDERS[it.provider].load() for it in self.receipts if it.approximate)
        return 2 * max((kernel.capabilities.error or 0.0 for kernel in ran), default=0.0)


@torch.no_grad()
def paired(workload: Workload, dtype: str, backend: str, device: str) -> Pair:
    torch.manual_seed(0)
    with torch.device(device):
        stock, forward = workload(getattr(torch, dtype))
    # Both read the same weights, so that neither has the better place in memory.
    weights = itertools.chain(stock.eval().parameters(), stock.buffers())
    attached = copy.deepcopy(stock, {id(weight): weight for weight in weights})
    hotshoe.attach(attached, backend)
    expected = forward(stock).float()
    with hotshoe.record() as log:
        difference = (forward(attached).float() - expected).norm() / expected.norm()
    return Pair(lambda: forward(stock), lambda: forward(attached), log.receipts, float(difference))


@torch.no_grad()
def time_model(name: str, dtype: str, backend: str, device: str, rounds: int) -> ModelTimes:
    pair = paired((WORKLOADS | SLOW_WORKLOADS)[name], dtype, backend, device)
    times = best_times({"stock": pair.stock, "attached": pair.attached}, rounds, device)
    provider = ", ".join(dict.fromkeys(f"{r.provider} ({r.build})" for r in pair.receipts))
    passes = min(_MOST_PASSES, math.ceil(_WATCHED_SECONDS / times["stock"]))
    turns = range(min(rounds, _MOST_TURNS))
    watched, audited = (
        statistics.median(_speed_kept(pair.stock, passes, device, audit) for _ in turns)
        for audit in (False, True)
    )
    seconds = times["stock"], times["attached"]
    rest = pair.difference, watched, audited, pair.allowance
    return ModelTimes(name, dtype, provider, *seconds, *rest)


def _speed_kept(forward: Callable[[], Tensor], passes: int, device: str, audit: bool) -> float:
    """Under a new watch. Every pass counts, since the first ones are audited the most."""
    plain = watched = 0.0
    with hotshoe.watch(audit=audit):
        for _ in range(passes):
            with observer.paused():
                plain += mean_time(forward, 1, device)
            watched += mean_time(forward, 1, device)
    return plain / watched


def host_library(package: str) -> Any:
    """Imports transformers or diffusers, or raises `UnavailableError`."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        fix = "pip install 'hotshoe[diffusers,transformers]'"
        reason = Reason("not-installed", f"{package} will not import: {error}", fix)
        raise UnavailableError("--models needs diffusers and transformers", [reason]) from error


def _flux(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    """One block of each kind, with 6 of Flux's 24 heads of 128: 3,584 image and 512 text tokens."""
    model = host_library("diffusers").FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=6
    )
    inputs = dict(
        hidden_states=torch.randn(1, 3584, 64, dtype=dtype),
        encoder_hidden_states=torch.randn(1, 512, 4096, dtype=dtype),
        pooled_projections=torch.randn(1, 768, dtype=dtype),
        timestep=torch.tensor([0.5]),
        img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(56), torch.arange(64)),
        txt_ids=torch.zeros(512, 3, dtype=torch.int64),
    )
    return nn.Module.to(model, dtype), lambda model: model(**inputs).sample


def _whisper_encoder(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    """The encoder of whisper-tiny, on 30 seconds of sound."""
    transformers = host_library("transformers")
    config = transformers.WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6)
    encoder = transformers.AutoModel.from_config(config, dtype=dtype).encoder
    features = torch.randn(1, 80, 3000, dtype=dtype)
    return encoder, lambda model: model(features).last_hidden_state


def _smollm2(dtype: torch.dtype) -> Any:
    transformers = host_library("transformers")
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=8192,
        tie_word_embeddings=True,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _prefill(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    tokens = torch.randint(49152, (1, 4096))
    return _smollm2(dtype), lambda model: model(tokens, logits_to_keep=1).logits


def _decode(context: int, paddings: Sequence[int] = ()) -> Workload:
    """One step. With `paddings` it is a batch, whose items are padded on the left by so much."""

    def workload(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
        batch = len(paddings) or 1
        model, token = _smollm2(dtype), torch.randint(49152, (batch, 1))
        real = torch.arange(context + 1) >= torch.tensor(paddings)[:, None] if paddings else None
        cache = host_library("transformers").DynamicCache(config=model.config)
        for layer in range(model.config.num_hidden_layers):
            cache.update(*torch.randn(2, batch, 3, context, 64, dtype=dtype), layer)

        def step(model: Any) -> Tensor:
            logits: Tensor = model(token, real, None, cache).logits  # the keyword varies by version
            cache.crop(-1)
            return logits

        return model, step

    return workload


def _generate_batch(dtype: torch.dtype) -> tuple[nn.Module, Forward]:
    """Continuous batching of 16 prompts of 200 to 2,000 tokens, with 32 new tokens each."""
    transformers = host_library("transformers")
    prompts = [torch.randint(49152, (length,)).tolist() for length in range(200, 2001, 120)]

    def generate(model: Any) -> Tensor:
        greedy = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)
        cache = transformers.ContinuousBatchingConfig(num_blocks=128, return_logprobs=True)
        outputs = model.generate_batch(prompts, greedy, cache)
        return torch.tensor([it.logprobs for it in outputs.values()])

    return _smollm2(dtype), generate


WORKLOADS: dict[str, Workload] = {
    "flux-4096": _flux,
    "whisper-encoder": _whisper_encoder,
    "smollm2-prefill-4096": _prefill,
    "smollm2-decode-64": _decode(64),
    "smollm2-decode-padded": _decode(64, (0, 8, 24, 48)),
    "smollm2-decode-4096": _decode(4096),
}
# These take minutes on a CPU, and are timed only when `--case` names them.
SLOW_WORKLOADS: dict[str, Workload] = {"smollm2-generate-batch": _generate_batch}
