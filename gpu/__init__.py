"""`make gpu` and `make gpu-kit`. docs/gpu.md describes both."""
