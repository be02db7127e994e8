"""Foundation models for multi-channel images: pretrain on single channels, finetune on all.

__init__.pyi lists the API. Each name is imported on first use, so that `import icvit` does not wait for torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
