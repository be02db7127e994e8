"""Several commands in one start of torchrun, which takes longer than all of them. Its argument is their words."""

import json
import sys

import torch

from icvit import distributed
from icvit.cli import program

if __name__ == "__main__":
    with distributed.process_group(torch.device("cpu")):
        for words in json.loads(sys.argv[1]):
            program.main(words, "icvit", standalone_mode=False)
