"""Users' text on a terminal."""


def inert(text: str) -> str:
    """With control characters spelt out, so that the terminal obeys none."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
