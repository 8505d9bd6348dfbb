"""Recording the step of each block once, and replaying the steps of all in one native call."""
