"""The built-in functions of the kernel language, with their portable definitions."""
