"""What can be told of the Triton kernels on an H100 with no GPU.

Calls go through the real front end, compiler and argument binder, down to a driver that launches
nothing. The figures catch waste. They say nothing of a kernel's time.
"""
