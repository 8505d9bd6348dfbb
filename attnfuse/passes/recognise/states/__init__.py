"""Attention with no softmax in linear time: its keys fold into a state of features x values."""
