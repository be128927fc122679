"""The commands as Python functions, from files to files. They report through the logger of this package."""
