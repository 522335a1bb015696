"""A model of which there is only the config, so that an operator can plan for it before downloading it."""

import json
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import StartError
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import is_installed
from launcher.preflight.model.identify import IdentifiedModel, recognise
from launcher.preflight.model.imagined_catalog import imagine_catalog
from launcher.preflight.model.whole_tower import has_whole_tower
from shard.checkpoint.config_json import read_json
from shard.checkpoint.listing import names_in, tokenizer_files
from shard.formats.methods.settings import with_side_files
from shard_proto.v1.control_pb2 import VisionPlan

_SIGNS_OF_WEIGHTS = (".safetensors", ".bin", ".index.json", ".gguf", ".onnx", ".h5", ".msgpack", ".pth", ".pt")
_NOTE = "this plan is from the config alone: the folder has no weights and no tokenizer, so neither was checked"
# The tower's size does not depend on the processor's settings, which are not here.
_COUNT_THE_TOWER = """
import json, math, sys
from shard.vision.features import ImageFeatures
shapes = ImageFeatures(json.load(sys.stdin), {}).shapes
print()
print(sum(map(math.prod, shapes.values())))
"""


@dataclass(frozen=True)
class ImaginedModel:
    model: IdentifiedModel
    vision: VisionPlan  # only its tower's size
    notes: list[str]


def holds_only_a_config(path: Path) -> bool:
    """A folder with any other part of a checkpoint is a download that went wrong, and is reported as one."""
    if not path.is_absolute() or not path.is_dir():
        return False
    names = names_in(path)
    has_more = tokenizer_files(names) or any(name.endswith(_SIGNS_OF_WEIGHTS) for name in names)
    return "config.json" in names and not has_more


def imagine_model(folder: Path, interpreter: ChildInterpreter, task: str) -> ImaginedModel:
    config = with_side_files(read_json(folder / "config.json"), folder)
    spec, described, pooling, notes = recognise(folder, names_in(folder), config, interpreter, task)
    catalog = described.imagined_catalog() if described else imagine_catalog(spec, config)
    model = IdentifiedModel(folder, config, catalog.spec, lambda: catalog, {}, pooling=pooling, notes=notes)
    if pooling or not has_whole_tower(model):
        return ImaginedModel(model, VisionPlan(), [_NOTE])

    elements = _count_tower(model, interpreter)
    if elements:
        note = "the weights include the vision tower, but the memory that it needs for an image is left out"
    else:
        note = "the vision tower is left out, because its size needs the extra `vision` and a config that it can read"
    return ImaginedModel(model, VisionPlan(weight_elements=elements), [_NOTE, note])


def _count_tower(model: IdentifiedModel, interpreter: ChildInterpreter) -> int:
    """0 if transformers cannot tell. The model would then serve only text."""
    if not all(map(is_installed, ("transformers", "PIL"))):
        return 0
    try:
        answer = interpreter.ask("sizing the vision tower", "-c", _COUNT_THE_TOWER, question=json.dumps(model.config))
    except StartError:
        return 0
    return int(answer)
