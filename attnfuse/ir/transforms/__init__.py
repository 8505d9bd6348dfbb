"""Whatever rewrites or analyses a program, once for all the lowerings."""
