"""Find the images that `data.path` means, with their labels, and check each one."""
