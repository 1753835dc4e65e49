"""Transcribes waves with the code of an export's card. `runtime.py` runs this file in a process of its own.

It reads a JSON object from standard input, and prints a line of JSON with each wave's text. It imports nothing of this
package, so the card's code runs as it will for a user.
"""

import json
import sys
from typing import Any

import numpy as np

if __name__ == "__main__":
    request = json.load(sys.stdin)
    variables: dict[str, Any] = {"folder": request["folder"]}
    exec(request["load_code"], variables)
    with np.load(request["waves"]) as waves:
        for name in waves:
            variables["wave"] = waves[name]
            exec(request["transcribe_code"], variables)
            print(json.dumps(variables["text"]), flush=True)
