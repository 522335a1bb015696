"""Self-tests and loads a model that reads its inputs whole, and sets it up on its lanes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shard.architecture.catalog import read_catalog
from shard.architecture.pooling import PoolingSpec
from shard.architecture.sharding import ONLY_RANK
from shard.engine.sequence import SequenceState
from shard.load_model import run_self_test
from shard.models.loader import Loader
from shard.models.mapped_files import WeightFiles
from shard.models.repack_store import RepackStore
from shard.parallel.group import RankGroup
from shard.pooling.answers import Vectors
from shard.pooling.attention import BackendAttention, BeginAttention, TorchAttention, attention_of
from shard.pooling.encoder import Encoder, EncoderWeights
from shard.pooling.head import Head, Part
from shard.pooling.lanes import Lanes, Reader
from shard.pooling.self_test import check_attention, check_products
from shard.runner.cuda_progress import CudaProgressReporter
from shard.runner.progress import ProgressReporter
from shard_kernels.interface import Attention, BackendSettings
from shard_kernels.self_test import KernelsUsed, create_backend
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.engine_pb2 import Pooling, Submit

_Model = Callable[[Sequence[SequenceState], Sequence[range]], Tensor]
"""As `Encoder`."""

_CPU_BATCH_TOKENS = 512


def load_encoder(assignment: Assignment, settings: BackendSettings, files: WeightFiles, progress: Progress) -> Lanes:
    plan = assignment.plan
    pooling = PoolingSpec.from_json(plan.model.pooling.head_json)
    config = json.loads(plan.model.config_json)
    is_on_a_gpu = plan.device == "cuda"
    reporter = CudaProgressReporter(progress, RankGroup()) if is_on_a_gpu else ProgressReporter(progress)
    load = _load_native if pooling.route == "encoder" else _load_via_transformers
    make_model = load(assignment, pooling, config, settings, files, progress, reporter)
    head = Head(pooling, files, settings.device)

    def make_reader() -> Reader:
        return partial(_read, make_model(), head, reporter)

    progress.enter(Phase.WARMING_UP)
    if is_on_a_gpu:
        lanes = Lanes(make_reader, threads=1, batch_tokens=plan.max_step_tokens)
        # The allocator keeps what is freed, so this claims the memory of a step before another tenant does.
        for batch in _largest_batches(plan):
            lanes.read_with_all_cores(batch)
    else:
        lanes = Lanes(make_reader, plan.threads, min(plan.max_step_tokens, _CPU_BATCH_TOKENS))
        lanes.read_with_all_cores([_made_up_input(min(plan.max_context, 8))])
    return lanes


def _read(model: _Model, head: Head, reporter: ProgressReporter, batch: Sequence[SequenceState]) -> Vectors:
    wanted = [head.pooled_positions(sequence) for sequence in batch]
    vectors = head.finish(head.pool(model(batch, wanted), [Part(each, each) for each in wanted]))
    reporter.wait()
    return vectors.cpu().numpy()


def _load_native(
    assignment: Assignment,
    pooling: PoolingSpec,
    config: dict[str, Any],
    settings: BackendSettings,
    files: WeightFiles,
    progress: Progress,
    reporter: ProgressReporter,
) -> Callable[[], _Model]:
    catalog = read_catalog(pooling.read_native_spec(config), pooling.model_files(files.paths))
    product_dtype = _product_dtype(settings)
    progress.enter(Phase.SELF_TEST)
    make_attention = _choose_attention(assignment, settings, attention_of(catalog.spec))
    check_products(product_dtype, settings.device)

    backend = create_backend(assignment.backend, settings)
    loader = Loader(catalog, ONLY_RANK, files, backend, RepackStore(), progress)
    progress.enter(Phase.LOADING, loader.total_bytes)
    weights = EncoderWeights(catalog.spec, loader, settings.device, product_dtype)
    for name, stored in catalog.tensors.items():
        if ".embeddings." not in name:  # the layers have their own copies
            files.evict(stored, files.view(stored))
    return lambda: Encoder(weights, make_attention(), reporter.layer_done)


def _product_dtype(settings: BackendSettings) -> torch.dtype:
    """With only the vector instructions for it, torch's bfloat16 is slower than its float32 on Intel's cores."""
    return torch.bfloat16 if settings.rounds_activations and settings.cpu_isa == "amx" else settings.dtype


def _choose_attention(
    assignment: Assignment, settings: BackendSettings, spec: Attention
) -> Callable[[], BeginAttention]:
    """It is self-tested, and each lane makes its own."""
    if assignment.plan.device == "cuda" or assignment.backend == "reference":
        run_self_test(assignment, settings, KernelsUsed([spec], activations=()))
        return lambda: BackendAttention(spec, create_backend(assignment.backend, settings))
    dtype = _product_dtype(settings)
    check_attention(TorchAttention(spec, dtype), spec, dtype)
    return partial(TorchAttention, spec, dtype)


def _load_via_transformers(
    assignment: Assignment,
    pooling: PoolingSpec,
    config: dict[str, Any],
    settings: BackendSettings,
    files: WeightFiles,
    progress: Progress,
    reporter: ProgressReporter,
) -> Callable[[], _Model]:
    progress.enter(Phase.IMPORTING)
    from shard.pooling.transformers_encoder import TransformersEncoder  # importing transformers takes seconds

    progress.enter(Phase.SELF_TEST)
    check_products(settings.dtype, settings.device)
    unwidened = replace(settings, weight_dtype=settings.dtype)
    model = TransformersEncoder(pooling, config, unwidened, files, progress, reporter.layer_done)
    return lambda: model


def _largest_batches(plan: Plan) -> list[list[SequenceState]]:
    """That of the longest inputs, and that of the most."""
    counts = {min(plan.max_step_tokens // plan.max_context, plan.max_batch_size), plan.max_batch_size}
    return [[_made_up_input(min(plan.max_context, max(1, plan.max_step_tokens // count)))] * count for count in counts]


def _made_up_input(length: int) -> SequenceState:
    return SequenceState(Submit(prompt=[0] * length, pooling=Pooling()))
