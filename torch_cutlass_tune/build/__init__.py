"""From a kernel's source to its binary: toolchain discovery, compile processes and the cache."""
