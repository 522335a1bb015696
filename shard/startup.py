"""From an assignment to a model that is ready to run, phase by phase."""

import ctypes
import os
import time

import torch

from shard.architecture.pooling import PoolingSpec
from shard.batch import Batch, most_drafted_tokens, placeholder
from shard.engine.adapter_slots import AdapterSlots
from shard.engine.cache_manager import CacheManager
from shard.engine.engine import Engine, RunBatch
from shard.engine.grammar import MaskWorkers
from shard.engine.pools.states import StateSlots
from shard.engine.pools.windows import WindowPages
from shard.engine.scheduler import Scheduler
from shard.engine.shares.pacer import Pacer
from shard.load_model import LoadedModel, load_model
from shard.models.mapped_files import WeightFiles
from shard.parallel.distributed import DistributedGroup
from shard.parallel.group import RankGroup
from shard.pooling.answers import Refusals
from shard.pooling.decoder_engine import DecoderEngine, with_output
from shard.pooling.encoder_engine import EncoderEngine
from shard.pooling.head import Head
from shard.pooling.load_encoder import load_encoder
from shard.runner import cuda_device, cuda_warmup
from shard.runner.cuda_progress import CudaProgressReporter
from shard.runner.progress import ProgressReporter
from shard.runner.runner import Runner
from shard.sampling.sampler import Sampler
from shard.sampling.state import SamplingRow, SamplingState
from shard_kernels.interface import BackendSettings
from shard_kernels.page_table import Span
from shard_kernels.selection import BACKENDS
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.engine_pb2 import Sampling

_IMAGE_TILES_PER_STEP = {"cpu": 1, "cuda": 4}
_TOKENS_BETWEEN_SNAPSHOTS = {"cpu": 16, "cuda": 64}  # on a GPU, each costs the host a launch for every recurrent layer


def start(assignment: Assignment, files: WeightFiles, progress: Progress) -> Runner:
    progress.enter(Phase.OPENING_DEVICE)
    settings = _open(assignment, progress)
    group = _connect(assignment, settings.device, progress)
    loaded = load_model(assignment, settings, group, files, progress)
    if pooling := _pooling_of(assignment.plan):
        loaded = loaded._replace(model=with_output(loaded.model, pooling, assignment.rank))
    _release_freed_memory()
    group.barrier()  # here the supervisor sees which rank is late, which it cannot for collectives queued on a GPU

    progress.enter(Phase.WARMING_UP)
    make_runner = _runner_on_a_gpu if settings.device.type == "cuda" else _runner_on_the_cpu
    runner = make_runner(loaded, assignment, group, progress)
    _run_small_steps(runner)
    return runner


def reads_inputs_whole(plan: Plan) -> bool:
    """Whether the model is an encoder, which has neither a cache nor a runner, and is started by `start_encoder`."""
    pooling = _pooling_of(plan)
    return pooling is not None and pooling.route != "decoder"


def start_encoder(assignment: Assignment, files: WeightFiles, progress: Progress) -> EncoderEngine:
    progress.enter(Phase.OPENING_DEVICE)
    settings = _open(assignment, progress)
    lanes = load_encoder(assignment, settings, files, progress)
    _release_freed_memory()
    return EncoderEngine(lanes, assignment.plan.max_batch_size, _refusals(assignment.plan))


def build_decoder_engine(assignment: Assignment, runner: Runner, run: RunBatch, files: WeightFiles) -> DecoderEngine:
    """Like `build_engine`, for a decoder that embeds or reranks."""
    plan = assignment.plan
    pooling = PoolingSpec.from_json(plan.model.pooling.head_json)
    scheduler = Scheduler(_cache_manager(assignment, runner), plan.max_batch_size, plan.max_step_tokens)
    head = Head(pooling, files, runner.backend.settings.device)
    return DecoderEngine(scheduler, run, head, runner.reporter, _refusals(plan))


def build_engine(assignment: Assignment, runner: Runner, run: RunBatch, *, is_paced: bool = True) -> Engine:
    """`run` runs a batch on all ranks, and `runner` is rank 0's. Pacing makes steps on a CPU depend on time."""
    plan = assignment.plan
    cache = _cache_manager(assignment, runner)
    max_tiles = _IMAGE_TILES_PER_STEP[plan.device]
    pacer = Pacer() if is_paced and plan.device == "cpu" else None
    clock = time.monotonic if is_paced else lambda: 0.0
    ahead = runner.tower.encode_ahead(runner.reporter.layer_done, clock) if runner.tower else None
    is_encoded = ahead.is_ready if ahead else None
    scheduler = Scheduler(
        cache, plan.max_batch_size, plan.max_step_tokens, plan.draft_tokens, max_tiles, pacer, is_encoded
    )
    sampler = Sampler(runner.backend, runner.seats, most_drafted_tokens(plan.draft_tokens))
    overlaps = _overlaps(plan) and not runner.model.keeps_own_cache
    why = plan.model.vision.refusal or "it has no vision tower"
    refusal = "" if runner.tower else f"this replica serves only text, because {why}"
    masks = MaskWorkers(plan.model)
    adapters = AdapterSlots(runner.adapters, run)
    return Engine(
        scheduler,
        run,
        sampler,
        runner.reporter,
        masks,
        overlaps=overlaps,
        image_refusal=refusal,
        adapters=adapters,
        ahead=ahead,
    )


def _pooling_of(plan: Plan) -> PoolingSpec | None:
    return PoolingSpec.from_json(plan.model.pooling.head_json) if plan.model.HasField("pooling") else None


def _refusals(plan: Plan) -> Refusals:
    return Refusals(plan.max_context, plan.model.vocab_size)


def _cache_manager(assignment: Assignment, runner: Runner) -> CacheManager:
    plan = assignment.plan
    layout = runner.layout
    size = runner.size
    is_in_model = runner.model.keeps_own_cache
    prefix_tokens = 0 if is_in_model else plan.replicas[assignment.replica].prefix_cache_tokens
    windows = None
    if runner.window_table:
        windows = WindowPages(size.window_pages, layout.page_size, layout.window, layout.step_tokens, prefix_tokens)
    states = None
    if size.states:
        snapshots = layout.snapshots_for(prefix_tokens)
        states = StateSlots(size.states, layout.page_size, snapshots, _TOKENS_BETWEEN_SNAPSHOTS[plan.device])
    return CacheManager(
        size.pages, layout.page_size, prefix_tokens, windows=windows, states=states, is_in_model=is_in_model
    )


def _overlaps(plan: Plan) -> bool:
    """A CPU computes a step while it is launched, so overlap would only hold each token back by a step."""
    return plan.device == "cuda" and not plan.draft_tokens


def _open(assignment: Assignment, progress: Progress) -> BackendSettings:
    """Sets up the process for its device, and opens the device."""
    plan = assignment.plan
    replica = plan.replicas[assignment.replica]
    os.environ.update(assignment.environment)
    has_writable_home = os.access(os.path.expanduser("~"), os.W_OK)  # not in a container, for one
    if assignment.scratch_directory and not has_writable_home:  # Triton must write what it compiles
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(assignment.scratch_directory, "triton"))
    torch.set_num_threads(plan.threads)
    device = cuda_device.open_device(replica.devices, assignment.rank) if plan.device == "cuda" else torch.device("cpu")
    return BackendSettings(
        device=device,
        dtype=getattr(torch, replica.compute_dtype),
        weight_dtype=getattr(torch, replica.weight_dtype),
        page_size=BACKENDS[assignment.backend].page_size,
        cpu_isa=assignment.cpu_isa,
        triton=replica.triton,
        narrow_products=replica.dtype == "float16" and replica.compute_dtype == "float32",
        rounds_activations=replica.rounds_activations and assignment.backend == "cpu",
        progress_address=ctypes.addressof(progress),
    )


def _connect(assignment: Assignment, device: torch.device, progress: Progress) -> RankGroup:
    ranks = len(assignment.plan.replicas[assignment.replica].devices)
    if ranks <= 1:
        return RankGroup()
    progress.enter(Phase.CONNECTING)
    return DistributedGroup(assignment.rank, ranks, device, assignment.store_file, progress)


def _release_freed_memory() -> None:
    """Converting weights leaves hundreds of megabytes free in the middle of the heap, which glibc would keep."""
    ctypes.CDLL(None).malloc_trim(0)


def _runner_on_a_gpu(loaded: LoadedModel, assignment: Assignment, group: RankGroup, progress: Progress) -> Runner:
    reporter = CudaProgressReporter(progress, group, has_fused_kernels=BACKENDS[assignment.backend].is_paged)
    runner = Runner(loaded, assignment.plan, group, reporter, progress)
    runner.step_memory = cuda_warmup.warm_up(runner, assignment)
    return runner


def _runner_on_the_cpu(loaded: LoadedModel, assignment: Assignment, group: RankGroup, progress: Progress) -> Runner:
    runner = Runner(loaded, assignment.plan, group, ProgressReporter(progress), progress)
    cache_tokens = assignment.plan.replicas[assignment.replica].cache_tokens
    runner.allocate(runner.size_for(cache_tokens))
    return runner


def _run_small_steps(runner: Runner) -> None:
    """A prompt and a token, so that the first request does not pay for all that is set up on first use."""
    logits = runner.run(Batch.of(tokens=[0, 0], spans=[Span(start=0, length=2, pages=[0])], logit_rows=[1]))
    sampled = None
    if logits is not None:
        sampling = Sampling(temperature=1, top_k=2, top_p=1, repetition_penalty=1)
        row = SamplingRow(SamplingState(sampling, [0], prompt_length=1))
        sampled = Sampler(runner.backend, seats=1).sample(logits, [row]).on_device
    if runner.step_memory is not None:  # on a GPU, where a token is filled in on the device and sent to the other ranks
        runner.run(Batch.of([placeholder(0)], [Span(start=2, length=1, pages=[0])], logit_rows=[0]), sampled)
    runner.reporter.wait()
    runner.model.release(0)
