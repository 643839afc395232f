"""Choosing a winner. Pure: the ``Screen`` and the ``Bench`` that are passed in do all measuring."""
