"""The name under which a GPU's tile sizes and measured choices are kept."""


def nvidia_architecture(capability: tuple[int, int]) -> str:
    """Consumer cards up to Blackwell have the matrix instructions and shared memory of sm_86."""
    if capability == (8, 0):
        return "sm_80"
    return {9: "sm_90", 10: "sm_100"}.get(capability[0], "sm_86")
