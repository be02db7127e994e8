"""Finetuning with labels: every recipe of `icvit finetune`."""
