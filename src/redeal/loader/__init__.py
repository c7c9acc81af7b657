"""Steps: positions, then indices, then data. Import `Loader` and `Step` from `redeal`."""
