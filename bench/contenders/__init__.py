"""Programs that the harness starts: the peers, and icvit where no command does just that work."""

import json
from pathlib import Path


def run_steps(step, count, log_every, metrics):
    """Call `step`, which returns its loss, and note the progress as a run of icvit does."""
    with Path(metrics).open("w", buffering=1) as file:
        for done in range(1, int(count) + 1):
            loss = step()
            if done % int(log_every) == 0:
                print(json.dumps({"step": done, "loss": loss.item()}), file=file)
