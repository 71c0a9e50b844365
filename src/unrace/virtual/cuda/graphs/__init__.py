"""CUDA's calls on graphs: capturing them, building them node by node, and launching them."""
