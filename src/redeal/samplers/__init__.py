"""Orders, one to a file. Import them from `redeal`."""
