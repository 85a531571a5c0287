"""Programs that know nothing of hotshoe, on pretrained models. torch's profiler counts apart."""

import json
import os

import pytest

import lanes
from watching import watched

pytestmark = pytest.mark.slow

COUNTED = """
import json, sys, torch
dtype = getattr(torch, sys.argv[1])
torch.manual_seed(0)
{load}
with torch.no_grad(), torch.profiler.profile() as profile:
    {run}
print(json.dumps({{it.key: it.count for it in profile.key_averages()}}))
"""
OPS = {
    "torch-flash": "aten::_scaled_dot_product_flash_attention_for_cpu",
    "eager": "aten::_softmax",
}
TEXTS = "['The kernel that you asked for runs, or you learn why not. ' * 9, 'Yes.']"


def text_model(kind, name, more=""):
    return f"""
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({name!r}, padding_side="left")
inputs = tokenizer({TEXTS}, padding=True, return_tensors="pt")
model = transformers.{kind}.from_pretrained({name!r}, dtype=dtype{more})
"""


SMOLLM2, GENERATE = "HuggingFaceTB/SmolLM2-135M-Instruct", "max_new_tokens=4, min_new_tokens=4"
PROGRAMS = {
    "SmolLM2": (
        text_model("AutoModelForCausalLM", SMOLLM2),
        f"model.generate(**inputs, {GENERATE})",
    ),
    "SmolLM2, eager": (
        text_model("AutoModelForCausalLM", SMOLLM2, ", attn_implementation='eager'"),
        f"model.generate(**inputs, {GENERATE})",
    ),
    "T5": (
        text_model("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        f"model.generate(**inputs, {GENERATE})",
    ),
    "Whisper": (
        "import transformers\nmodel = transformers.AutoModelForSpeechSeq2Seq"
        ".from_pretrained('openai/whisper-tiny', dtype=dtype)",
        "model(torch.randn(1, 80, 3000).to(dtype), decoder_input_ids=torch.tensor([[50258, 7]]))",
    ),
    "DINOv2": (
        "import transformers\n"
        "model = transformers.AutoModel.from_pretrained('facebook/dinov2-small', dtype=dtype)",
        "model(torch.randn(2, 3, 224, 224).to(dtype))",
    ),
    "DDPM": (
        "import diffusers\n"
        "model = diffusers.DDIMPipeline.from_pretrained('google/ddpm-cifar10-32').unet.to(dtype)",
        "model(torch.randn(1, 3, 32, 32).to(dtype), 500)",
    ),
    "sentence-transformers": (
        "from sentence_transformers import SentenceTransformer\n"
        "model = SentenceTransformer('sentence-transformers/all-MiniLM-L6-v2').to(dtype)",
        f"model.encode({TEXTS} * 3, batch_size=4, convert_to_tensor=True)",
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_counts_are_the_profilers_and_the_audit_raises_no_alarm(tmp_path, name, dtype):
    environment = dict(os.environ)
    if name == "sentence-transformers":
        needs = ("scikit-learn", "scipy", "joblib", "threadpoolctl", "narwhals", "cloudpickle")
        environment["PYTHONPATH"] = str(lanes.overlay(name, "sentence-transformers==6.3.0", *needs))
    load, run = PROGRAMS[name]
    code = COUNTED.format(load=load, run=run)
    found = watched(tmp_path, "--audit", "script.py", dtype, code=code, environment=environment)
    assert found.status == 0, found.stderr
    kernel = "eager" if "eager" in name else "torch-flash"
    assert found.calls == {kernel: json.loads(found.stdout)[OPS[kernel]]}
    assert all(it["module"] for it in found.receipts)
    errors = [it["error"] for it in found.receipts]
    print(name, dtype, found.calls, max(it or 0 for it in errors))
    assert kernel == "eager" or max(errors) < (1e-4 if dtype == "float32" else 0.01)
    assert "wrong answer" not in found.stderr
