"""Small helpers that know nothing about jobs, data or models. Each module can be read by itself.

- `disk.py` writes files and folders atomically, and locks them. Start here before writing into a run's folder.
- `seeding.py` derives every random seed from the position in the run, which exact resuming rests on.
- `terminal.py` prints for the user, and `text.py` formats counts and lists for messages.
- `parallel.py` spreads work over processes.
- `patterns.py` selects tensors by name.
- `clock.py` parses times like 1:02:03.5.
- `torch_private.py` is the only place that uses torch's private names.

This file imports none of them, because some load torch, and commands like `status` must start without it.
"""
