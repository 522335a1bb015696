"""Fetches and checks one model, and gathers all that the planner needs to know of it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config import Config
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model.adapters import settle_adapters
from launcher.preflight.model.config_only import imagine_model
from launcher.preflight.model.identify import IdentifiedModel, identify_model
from launcher.preflight.model.locate import commit_of, locate
from launcher.preflight.model.pooling.inputs import read_input_rules
from launcher.preflight.model.pooling.settle import planned_spec, pooling_plan, settle_config
from launcher.preflight.model.request_defaults import settle_defaults
from launcher.preflight.model.tokenizer.check import inspect_tokenizer
from launcher.preflight.model.vision import settle_vision
from launcher.preflight.problems import Problems
from shard.architecture.catalog import Catalog
from shard.architecture.spec import ModelSpec
from shard.checkpoint.identity import identify_files
from shard.checkpoint.listing import names_in
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import ModelPlan, VisionPlan


@dataclass
class InspectedModel:
    config: Config  # as this model sees it, and as it is to be planned
    spec: ModelSpec
    plan: ModelPlan
    catalog: Catalog | None = None  # None if the weights were not asked for
    vision: VisionPlan | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class ModelInspector:
    def __init__(self, config: Config, interpreter: ChildInterpreter, progress: Progress, problems: Problems) -> None:
        """`config` has only this model. A problem that ends the inspection is raised, and any other recorded."""
        self._config = config
        self._interpreter = interpreter
        self._progress = progress
        self._problems = problems

    def inspect(self, tokenizer_file: Path, *, weights: bool) -> InspectedModel:
        """Without `weights`, only GGUF files are fetched, since they hold the tokenizer and the model's sizes."""
        model = self._find(weights=weights)
        inspected = self._outline(model)
        with self._problems.recording():
            self._inspect_text_and_images(model, inspected, tokenizer_file)
        if weights:
            inspected.catalog = _planned_catalog(model, inspected)
            files = [*inspected.catalog.files]
            if model.pooling:
                for step in model.pooling.steps:
                    step.find_tensors(files)
                files += model.pooling.files
            inspected.plan.weights.extend(identify_files(files, self._progress.advance))
            with self._problems.recording():
                adapters = settle_adapters(self._config.model, inspected.catalog, self._progress)
                inspected.plan.requests.adapters.extend(adapters)
        return inspected

    def imagine(self) -> InspectedModel:
        """For a folder that holds only a config."""
        imagined = imagine_model(Path(str(self._config.model.id)), self._interpreter, self._config.model.task)
        self._progress.advance()
        inspected = self._outline(imagined.model)
        inspected.catalog = _planned_catalog(imagined.model, inspected)
        inspected.vision = imagined.vision
        inspected.notes += imagined.notes
        return inspected

    def _find(self, *, weights: bool) -> IdentifiedModel:
        task = self._config.model.task

        def vet(folder: Path, names: list[str]) -> None:
            identify_model(folder, names, self._interpreter, task=task)

        path = locate(self._config.model, self._progress, vet, weights=weights)
        self._progress.enter(Phase.CHECKING)
        if path.is_dir():
            return identify_model(path, names_in(path), self._interpreter, weights=weights, task=task)
        # Other models do not pay for the import of gguf.
        from launcher.preflight.model.gguf_model import identify_gguf

        return identify_gguf(path, self._progress.advance, task)

    def _outline(self, model: IdentifiedModel) -> InspectedModel:
        """What the model's config alone tells."""
        model_config = self._config.model
        is_local = Path(str(model_config.id)).is_absolute()
        plan = ModelPlan(
            name=model_config.name,
            folder=str(model.folder),
            commit="" if is_local else commit_of(model.folder),
            family=model.spec.family,
            config_json=json.dumps(model.config),
            vocab_size=model.spec.vocab_size,
        )
        if not model.pooling:
            return InspectedModel(self._config, model.spec, plan)
        plan.pooling.CopyFrom(pooling_plan(model, model.pooling))
        config = settle_config(self._config, model, model.pooling)
        return InspectedModel(config, planned_spec(model.spec, config, model), plan, notes=list(model.notes))

    def _inspect_text_and_images(self, model: IdentifiedModel, inspected: InspectedModel, tokenizer_file: Path) -> None:
        model_config = self._config.model
        text_plan, warnings = inspect_tokenizer(model, model_config.chat_template, tokenizer_file, self._interpreter)
        inspected.plan.MergeFrom(text_plan)
        inspected.warnings += warnings
        if model.pooling:
            inspected.plan.pooling.CopyFrom(pooling_plan(model, model.pooling, str(tokenizer_file)))
            inspected.plan.pooling.inputs_json = read_input_rules(model, model.pooling.task, text_plan)
            inspected.plan.requests.aliases.extend(model_config.aliases)
            return

        source = model.gguf.path.name if model.gguf else "generation_config.json"
        defaults, notes = settle_defaults(model_config, model.generation_config, source)
        inspected.plan.requests.CopyFrom(defaults)
        inspected.notes += notes

        inspected.vision, notes = settle_vision(model, str(tokenizer_file), self._interpreter)
        inspected.notes += notes
        if inspected.vision is not None:
            inspected.plan.vision.CopyFrom(inspected.vision)


def _planned_catalog(model: IdentifiedModel, inspected: InspectedModel) -> Catalog:
    catalog = model.find_catalog()
    return replace(catalog, spec=planned_spec(catalog.spec, inspected.config, model)) if model.pooling else catalog
