"""Case files, golden vectors and folders of results."""
