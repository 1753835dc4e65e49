"""`accel-asr pack`: copies a manifest's audio into tar shards, and writes a manifest that points into them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Manifest, Overrides, Verbose
from accel_asr.engine import launcher
from accel_asr.errors import UserError
from accel_asr.utils.terminal import show, show_progress


def pack(
    manifest: Manifest,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Write to this new folder.")],
    shard_size: Annotated[
        int, typer.Option("--shard-size", min=1, metavar="N", help="Put at most this many utterances into a shard.")
    ] = 1000,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write tar shards and DIR/manifest.jsonl, for disks that are slow to open many files."""
    if launcher.global_rank() == 0:  # under a launcher every rank runs this command, and one is enough
        show(_pack_manifest(manifest, output, shard_size, overrides or []))


def _pack_manifest(manifest: Path, output: Path, shard_size: int, overrides: Sequence[str]) -> str:
    """Parses the manifest into a cached index, and packs its usable rows. Returns a summary for the user."""
    from accel_asr.data import packing
    from accel_asr.data.index import cache
    from accel_asr.data.index.corpus import Corpus
    from accel_asr.data.index.rows import Rows
    from accel_asr.data.manifests.reading import ManifestOptions
    from accel_asr.job.placeholder import placeholder_job
    from accel_asr.job.schema import MANIFEST_READING_KEYS
    from accel_asr.job.values import absolute
    from accel_asr.models.resolution import resolve_job
    from accel_asr.run_dir.outputs import claim_folder

    manifest = absolute(manifest)
    folder = claim_folder(absolute(output)).path
    # `pack` takes no job file. A minimal job stands in for one, so that --set is validated as it is in training.
    source = placeholder_job({"train": str(manifest)}, overrides)
    settable_keys = (*MANIFEST_READING_KEYS, "data.max_left_out")  # packing reads no other key of a job
    for name in source.overrides:
        if name not in settable_keys:
            settable = ", ".join(settable_keys)
            raise UserError(f"--set {name} has no effect on packing. You can set {settable}.")
    settings = resolve_job(source).data

    # Indexing may take the lengths from the manifest and not measure the audio, since packing reads all of it anyway.
    trust_duration = True
    cache_folder = cache.cache_folder(settings.cache_dir)
    index = cache.open_index(manifest, ManifestOptions.of(settings), trust_duration, cache_folder, show_progress)
    faults = [fault for fault, _ in index.faults()]  # one for each line that gave no row
    return packing.pack(Corpus.of(Rows([index])), faults, folder, shard_size, settings.max_left_out)
