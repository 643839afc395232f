"""Choosing a winner. Pure: all measuring is done by the ``Bench`` that is passed in."""
