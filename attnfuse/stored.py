"""Opening what users stored with an earlier release."""


def upgraded_program(text: str, version: int) -> str:
    """An exported program's text in the current version of the format."""
    if version < 2:
        text = text.replace("softmax=False", "reductions=[sum]")
    return text
