"""Cursors, saved states and their consolidation. Import them from `redeal`."""
