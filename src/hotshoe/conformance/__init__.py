"""Whether a kernel keeps the contract: cases, tolerances and the comparison with `reference`."""
