"""The real vllm_omni, on a CPU. vLLM itself and the host's other dependencies are mocks."""

import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

MOCKED = ("vllm", "vllm_omni.quantization", "pydantic")


class _MockClass(type):
    def __getattr__(cls, name):
        if not name.isupper():
            raise AttributeError(name)
        return name  # an enum's member

    def __call__(cls, *args, **kwargs):
        return super().__call__()


class _Mock(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _MockClass(name, (), {}) if name[0].isupper() else MagicMock(name=name))
        return vars(self)[name]


class _Mocker(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(name == mocked or name.startswith(f"{mocked}.") for mocked in MOCKED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Mock(spec.name)

    def exec_module(self, module):
        pass


def _start():
    sys.meta_path.insert(0, _Mocker())
    # The package's initialiser patches vLLM, so it is left out.
    sys.modules["vllm_omni"] = importlib.util.module_from_spec(
        importlib.util.find_spec("vllm_omni")
    )
    importlib.import_module("vllm.envs").VLLM_PLUGINS = None
    importlib.import_module("vllm.config.utils").config = lambda cls: cls
    importlib.import_module(
        "vllm.utils.import_utils"
    ).resolve_obj_by_qualname = pkgutil.resolve_name

    import vllm_omni.platforms
    from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
    from vllm_omni.platforms.interface import UnspecifiedOmniPlatform
    from vllm_omni.plugins import load_omni_general_plugins

    class CpuPlatform(UnspecifiedOmniPlatform):
        """The host has none. It selects by name in the two steps that the GPU platforms take."""

        @classmethod
        def get_diffusion_attn_backend_cls(cls, selected_backend, head_size, allow_trtllm_default):
            cls.validate_diffusion_attn_backend(selected_backend)
            return DiffusionAttentionBackendEnum[selected_backend.upper()].get_path()

    vllm_omni.platforms._current_omni_platform = CpuPlatform()
    load_omni_general_plugins()


def configured(backend="HOTSHOE", ring_degree=1, deterministic=False):
    """The block in which a server builds its model."""
    from vllm_omni.diffusion.config import set_current_diffusion_config
    from vllm_omni.diffusion.data import AttentionConfig, AttentionSpec

    config = SimpleNamespace(
        diffusion_attention_config=AttentionConfig(default=AttentionSpec(backend)),
        parallel_config=SimpleNamespace(ring_degree=ring_degree),
        fa_deterministic=deterministic,
    )
    return set_current_diffusion_config(config)


def layer(backend="HOTSHOE", ring_degree=1, deterministic=False, **arguments):
    """The host's `Attention` layer, built as a model builds it."""
    from vllm_omni.diffusion.attention.layer import Attention

    defaults = dict(num_heads=4, num_kv_heads=2, head_size=16, causal=False, softmax_scale=0.4)
    with configured(backend, ring_degree, deterministic):
        return Attention(**{**defaults, "prefix": "blocks.0.attn", **arguments})


_start()
