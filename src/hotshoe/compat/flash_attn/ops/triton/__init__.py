"""Named after the originals. Nothing here needs Triton."""
