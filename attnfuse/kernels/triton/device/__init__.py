"""The Triton functions. `parts.py` names what they pass to each other.

`P` holds what is known when compiling: tile sizes, flags, and the functions generated from the
program. Those are pointwise, so the shapes of the positions they are given decide a tile's shape.
"""
