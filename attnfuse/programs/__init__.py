"""Programs built by hand, for callers that know their layout: `hf/` and `serving/`."""
