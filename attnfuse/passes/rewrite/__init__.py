"""Deciding what to replace, and splicing it into a copy of Dynamo's graph."""
