"""Fetches a model's LoRA adapters, and checks that they fit it."""

from pathlib import Path

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from launcher.preflight.problems import Problems
from shard.adapters.peft_config import CONFIG_FILE, MERGE_IT
from shard.adapters.targets import Targets
from shard.adapters.terms import WEIGHT_FILES, chunks_of, read_terms, start_digest
from shard.architecture.catalog import Catalog
from shard_proto.progress import Phase, Progress
from shard_proto.v1.engine_pb2 import Adapter


def settle_adapters(model: ModelConfig, catalog: Catalog, progress: Progress) -> list[Adapter]:
    """Raises with the problems of all of them, each under its adapter's name."""
    if not model.adapters:
        return []
    if catalog.spec.via_transformers:
        why = f"only native families take adapters, and {catalog.spec.family} runs through transformers"
        raise StartError(*(f"adapter {name}: {why}; {MERGE_IT}" for name in model.adapters))

    targets = Targets(catalog.spec)
    adapters = []
    problems = Problems()
    for name, source in model.adapters.items():
        own = Problems()
        with own.recording():
            adapters.append(_describe(name, _find_weights(source, progress), targets, progress))
        problems.all += [f"adapter {name}: {problem}" for problem in own.all]
        problems.exit_code = max(problems.exit_code, own.exit_code)
    if problems:
        raise StartError(*problems.all, exit_code=problems.exit_code)
    return adapters


def _find_weights(source: str, progress: Progress) -> Path:
    folder = Path(source)
    if not folder.is_absolute():
        # A local adapter does not pay for the import of huggingface_hub.
        from launcher.preflight.model.hub.adapter_download import fetch_adapter

        weights = fetch_adapter(source, progress)
        progress.enter(Phase.CHECKING)
        return weights
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise StartError(f"{folder}: {error.strerror}; give the folder that holds {CONFIG_FILE}") from None
    for name in WEIGHT_FILES:
        if name in names:
            return folder / name
    raise StartError(f"{folder} has no {WEIGHT_FILES[0]}; give a folder that PEFT's save_pretrained() wrote")


def _describe(name: str, weights: Path, targets: Targets, progress: Progress) -> Adapter:
    terms = read_terms(weights, targets)
    digest = start_digest(terms)
    for chunk in chunks_of(weights):
        digest.update(chunk)
        progress.advance()
    size = sum(term.a.size + term.b.size for term in terms.values())
    return Adapter(name=name, size=size, path=str(weights), digest=digest.digest())
