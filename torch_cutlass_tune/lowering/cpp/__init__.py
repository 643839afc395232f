"""Our kernels in Inductor's C++ wrapper, which AOTInductor and ``cpp_wrapper`` generate."""
