"""Find out whether a model's explanations can be forged."""

import lazy_loader

__version__ = "0.4.0"

# The public names are listed in __init__.pyi and imported on first use, so that `nullsight --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
