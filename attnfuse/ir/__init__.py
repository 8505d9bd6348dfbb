"""What a kernel computes, as small immutable values. Imports neither passes nor kernels."""
