"""The last `detach()` undoes the patches to the hosts."""

import subprocess
import sys
from pathlib import Path


def test_the_patches_come_and_go():
    """Other tests leave models attached and import the integrations, which keeps the patches."""
    checks = Path(__file__).with_name("patch_checks.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", checks], check=True)
