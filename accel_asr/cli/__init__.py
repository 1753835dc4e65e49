"""The command line. Each command has one module or folder, which takes arguments and prints text."""
