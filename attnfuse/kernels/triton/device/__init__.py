"""The Triton functions. They reach a program's generated expressions through `P`.

a   the call's tensors and numbers, which only generated code takes apart
P   what is known when compiling: generated functions, tile sizes and flags
b   a batch entry: (its flat index, then each batch axis)
r   rows: (which lanes exist, then each row axis)
k   keys: (which lanes exist, the key axis, then any page ids looked up ahead)
f   features: (which lanes exist, the feature axis)

Generated code is pointwise, so the shapes of `r`, `k` and `f` decide the shape of a tile.
"""
