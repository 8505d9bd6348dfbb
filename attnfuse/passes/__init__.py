"""Capture a graph, recognise its attention, rewrite it. Imports no kernel."""
