"""The adapter for PyTorch. Importing this package does not import PyTorch."""
