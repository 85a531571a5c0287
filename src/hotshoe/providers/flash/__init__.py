"""The one adapter for FlashAttention-shaped modules: `FlashKernel(module, dialect, build)`."""
