"""The kernels that come with torch."""
