"""The engines that compute, one folder for each. None imports another."""
