"""Other libraries' interfaces, over redeal's samplers."""
