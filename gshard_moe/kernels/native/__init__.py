"""Kernels in C++ for one CPU device. A module here calls the header of the same name."""
