"""`sage` on the real Triton kernels. test_sage.py runs this file where Triton interprets them."""

import functools
import sys
import types

import pytest
import torch

import doubles
from hotshoe.conformance import matrix
from hotshoe.providers.registry import PROVIDERS
from machines import RTX_3090
from sage_traps import *  # noqa: F403
from sage_traps import quick_cases

sys.modules["sageattention._fused"] = types.ModuleType("_fused")  # version 2's CUDA extension


class OnCuda(torch.Tensor):
    is_cuda = True


def on_the_cpu(function):
    @functools.wraps(function)
    def run(q, *others, **keywords):
        result = function(q.as_subclass(OnCuda), *others, **keywords)
        return torch.utils._pytree.tree_map(lambda it: it.as_subclass(torch.Tensor), result)

    return run


@pytest.fixture(autouse=True)
def _no_provider_outlives_its_test():
    """Here it does, since each first-use check takes seconds."""


@pytest.fixture(scope="module")
def sage():
    import sageattention

    with pytest.MonkeyPatch.context() as patch:
        for name in ("sageattn", "sageattn_qk_int8_pv_fp16_triton"):
            if hasattr(sageattention, name):
                patch.setattr(sageattention, name, on_the_cpu(getattr(sageattention, name)))
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(matrix, "detect_host", lambda device: RTX_3090)
        patch.setattr(matrix, "_DTYPES", ("float16",))  # the interpreter has no bfloat16
        doubles.pretend(patch, RTX_3090)
        yield sageattention


def test_it_passes_the_matrix(sage):
    outcomes = [matrix.judge(PROVIDERS["sage"], case, "cpu") for case in quick_cases()]
    assert [it for it in outcomes if it.status not in ("passed", "refused")] == []
    assert {it.feature for it in outcomes if it.status == "passed"} >= {
        *("plain", "head size 128", "GQA", "softmax_scale", "causal", "packed", "visible NaN"),
        *("strided views", "packed strided views", "hidden NaN, packed"),
    }
