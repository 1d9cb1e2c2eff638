"""Every parser of the project's own as a function of bytes, which raises only if the parser is at fault.

fuzz.py runs each under atheris, and test_parsers.py on seeded mutations.
"""

from fuzzing import files, images, messages, network, settings

__all__ = ["files", "images", "messages", "network", "settings"]
