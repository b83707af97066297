"""Trace how a language model's decision forms across depth, and test what causes it.

Names are imported on first use, so that analysing a saved run never imports torch.
``__init__.pyi`` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.4.0"
