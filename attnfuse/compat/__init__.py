"""Every private API of PyTorch, Triton and transformers in use, to be checked on an upgrade."""
