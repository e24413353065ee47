"""The OpenCL devices. Only this package imports pyopencl."""
