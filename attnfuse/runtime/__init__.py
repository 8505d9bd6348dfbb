"""From an op in a graph to a running kernel."""
