"""The built-in tasks: a file for a simple one, else a folder. Importing one registers it."""

from importlib import import_module
from pkgutil import walk_packages

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
