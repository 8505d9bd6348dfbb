"""From Dynamo's graph to a timeline of ATen operators."""
