"""Text from a file, made safe to show."""


def printable(text: object) -> str:
    r"""One line, with whatever a terminal would obey or hide spelt out, as in ``\x1b``.

    That covers controls, line breaks, changes of writing direction and lone surrogates.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
