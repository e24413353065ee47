"""Direct Feedback Alignment: layer-parallel training on MPI and OpenCL."""
