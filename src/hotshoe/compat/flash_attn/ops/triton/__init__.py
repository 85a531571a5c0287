"""This package has FlashAttention's name for it, but nothing here needs Triton."""
