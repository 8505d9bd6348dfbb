"""Seeing what happened: what was fused, what was not and why."""
