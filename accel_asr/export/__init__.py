"""The `export` command, which writes a self-contained model for another runtime.

The writer of each format lives with its model family, and is listed in that family's `exporters`. This package chooses
the writer, and adds the model card and the list of files.
"""
