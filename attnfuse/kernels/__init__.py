"""Three lowerings of the same programs. They only print and schedule."""
