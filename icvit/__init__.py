"""Foundation models for multi-channel images: pretrain on single channels, finetune on all."""

__version__ = "0.1.0"
