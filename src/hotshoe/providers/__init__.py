"""The kernels: what each can compute, how it loads and how it is called."""
