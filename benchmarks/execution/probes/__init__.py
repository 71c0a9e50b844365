"""Small kernels that run one instruction each, on the CPU or on a Hopper GPU, from the same inputs."""
