"""Operations: a call's forward and backward pass, and their adapter for PyTorch."""
