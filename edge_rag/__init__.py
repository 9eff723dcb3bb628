"""Ask questions of your own documents, offline, and get quick, cited answers."""

from pkgutil import extend_path

# Inside a clone this folder shadows the installed package, which holds the subpackages.
__path__ = extend_path(__path__, __name__)
