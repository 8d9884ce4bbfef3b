"""The loops that evaluate the derivatives of a formula."""
