"""`python tests/fuzz.py NAME [libFuzzer's options]` runs atheris on a check in parsers.py."""

import gc
import re
import sys
from types import FunctionType

import atheris

import parsers
from lanes import LANES

# atheris' import hook misses an editable install.
for function in gc.get_objects():
    if type(function) is FunctionType and str(function.__module__).startswith("hotshoe."):
        atheris.instrument_func(function)

name, *options = sys.argv[1:]
check = getattr(parsers, name)
corpus = LANES / "fuzz" / name
corpus.mkdir(parents=True, exist_ok=True)
for number, sample in enumerate(parsers.SAMPLES[check]):
    (corpus / f"sample-{number}").write_bytes(sample)

# Coverage cannot see inside a regular expression, so the words of the samples are offered too.
words = {word for it in parsers.SAMPLES[check] for word in re.findall(rb"[\w.+]{2,40}", it)}
dictionary = corpus.with_suffix(".dict")
dictionary.write_bytes(b"".join(b'"%s"\n' % word for word in sorted(words)))

caps = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048"]
places = [f"-dict={dictionary}", f"-artifact_prefix={corpus}-", str(corpus)]
atheris.Setup([sys.argv[0], *caps, *options, *places], check)
atheris.Fuzz()
