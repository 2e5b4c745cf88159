"""A callback that holds up one save, as a large checkpoint on its way to S3 would."""

import os
import signal
import time
from pathlib import Path

import fastimagenet as fi

SET_CALLBACK = '--set=callbacks=["slow_saving:SlowSaving"]'


def slow_down_saving(gate, trouble):
    """The next save of the run with this $GATE takes `trouble` seconds, or will "freeze" or "refuse".

    Returns a file that vanishes when that save begins.
    """
    gate.with_name("partial").write_text(str(trouble))
    return gate.with_name("partial").rename(gate.with_name("trouble"))


class SlowSaving(fi.Callback):
    def state_dict(self):
        note = Path(os.environ["GATE"]).with_name("trouble")
        if os.environ["RANK"] == "0" and note.exists():
            trouble = note.read_text()
            note.unlink()
            time.sleep(1)  # the test's signal comes first, also if this is an epoch's own save
            if trouble == "refuse":
                raise fi.UserError("The disk is full.")
            if trouble == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(float(trouble))
        return {}

    def load_state_dict(self, state):
        pass
