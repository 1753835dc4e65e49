"""`check --clean`: manifests of the usable rows. Each set gets its own, so that no scored row is trained on."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from accel_asr.data import writing
from accel_asr.data.index.corpus import Rows
from accel_asr.data.manifests import tree
from accel_asr.errors import UserError
from accel_asr.run_dir import outputs
from accel_asr.utils.text import format_count

_HINT = "Give another name with --clean."
_READ_AS_ANOTHER_FORMAT = (".gz", ".toml", ".scp", *tree.SHARD_SUFFIXES, *tree.SUBTITLE_SUFFIXES, *tree.AUDIO_SUFFIXES)


class CleanManifests:
    """Making one claims the paths, so that a refusal comes before the work."""

    def __init__(self, path: Path, scored_sets: Sequence[str], inputs: Sequence[Path]) -> None:
        """`path` is for the training rows. The other sets lie beside it, as in clean-valid.jsonl."""
        self._outputs = {"train": outputs.claim_file(path, hint=_HINT)}
        if path.suffix.lower() in _READ_AS_ANOTHER_FORMAT:
            raise UserError(f"{path} would hold JSON Lines, so its name should end with .jsonl. {_HINT}")
        for name in scored_sets:
            beside = path.with_stem(path.stem + "-" + re.sub(r"\W+", "-", name))
            self._outputs[name] = outputs.claim_file(beside, hint=_HINT)
        read = {manifest.resolve() for manifest in inputs}
        for output in self._outputs.values():
            if output.path in read:  # an empty or missing file would count as free
                raise UserError(f"{output.user_path} is one of the manifests to check. {_HINT}")
        self._audio_folder = path.with_name(f"{path.stem}-audio")

    def write(self, sets: Mapping[str, Rows], encoding: str) -> list[str]:
        """Returns what was done, in words. `encoding` is the job's, which its user may keep for the new manifests."""
        only_ascii = encoding != "utf-8"
        with ExitStack() as stack:

            def open_folder() -> Path:
                return stack.enter_context(outputs.claim_folder(self._audio_folder, hint=_HINT).write_folder())

            copies = writing.AudioCopies(self._audio_folder.resolve(), open_folder)
            contents = {name: b"".join(writing.manifest_lines(rows, copies, only_ascii)) for name, rows in sets.items()}
        done = []
        for name, output in self._outputs.items():
            of_set = f" of {name}" if len(self._outputs) > 1 else ""
            if contents.get(name):
                output.write(contents[name])
                done.append(f"Wrote {format_count(len(sets[name]), 'utterance')}{of_set} to {output.user_path}.")
            else:
                done.append(f"No row{of_set} is usable, so {output.user_path} was not written.")
        if len(copies):
            done.append(f"Copied audio that had no file of its own to {self._audio_folder}.")
        return done
