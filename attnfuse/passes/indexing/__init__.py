"""Where an element lies, through any chain of views and gathers."""
