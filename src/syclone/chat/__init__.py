"""Chat templates, tool-call formats, and parsing of output into content, reasoning and calls."""
