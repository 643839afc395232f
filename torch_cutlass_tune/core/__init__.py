"""Frozen records of problems, decisions and settings. Nothing here touches torch or the disk."""
