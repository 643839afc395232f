"""Tuning ahead of a program's run: what the commands ``run``, ``tune`` and ``cache`` do."""
