"""The `export` command, which writes a self-contained model for another runtime.

A family is the code for one kind of model, such as Whisper. Each family has a writer for each of its formats, and lists
them in its `exporters`. This package chooses the writer, and adds the model card and the list of files.

A format's name is its key in `exporters`. It also becomes the `library_name` on the model card, except that "hf"
becomes "transformers". So a format should be named after the library that loads it.
"""
