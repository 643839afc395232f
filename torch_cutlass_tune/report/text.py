"""Text from a file, made safe to show."""


def printable(text: object) -> str:
    r"""One line, with whatever a terminal would obey or hide spelt out, as in ``\x1b``.

    That covers controls, line breaks, changes of writing direction and lone surrogates.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def clipped(text: object, most: int) -> str:
    """As ``printable``, in ``most`` characters or fewer."""
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else f"{shown[: most - 3]}..."
