"""Turns an epilogue into C++."""
