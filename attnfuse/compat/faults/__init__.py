"""One workaround a file. Each says what upstream does wrong, and in which versions."""
