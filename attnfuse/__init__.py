"""Fused, paged attention for `torch.compile`."""
