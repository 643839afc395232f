"""Files, locks, time limits, the device and the log."""
