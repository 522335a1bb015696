"""Tells the router where new requests go: to which generation of each model, and to which workers."""

from launcher.config.schema import ModelConfig, WorkerConfig
from launcher.supervisor.generations.workload import Workload
from shard_proto import VERSION
from shard_proto.v1.control_pb2 import Destination, Plan
from shard_proto.v1.inference_pb2 import Info


def destinations(workload: Workload) -> list[Destination]:
    config = workload.current.config
    models = [_model(workload, model) for model in config.models]
    return models + [_worker(workload, worker) for worker in config.routed_workers]


def task_of(plan: Plan) -> str:
    return plan.model.pooling.task or "generate"


def _model(workload: Workload, model: ModelConfig) -> Destination:
    destination = Destination(name=model.name, names=model.names, adapters=list(model.adapters))
    destination.loads_on_demand = model.load == "demand"
    if plan := workload.current.plans.get(model.name):
        destination.info.CopyFrom(info_of(plan))
        destination.commit = plan.model.commit
        destination.max_batch_size = plan.max_batch_size
    if rollout := workload.models.rollouts.get(model.name):
        destination.generation = rollout.current.number
        destination.is_open = rollout.is_open
        if not workload.incoming:
            destination.error = rollout.current.why_stranded or ""
    # A reload may yet mend it, and its requests wait for that. If it is the only one, the server's end tells them.
    error = workload.models.error_of(workload.current, model.name)
    if error and workload.current.config.serves_several and not workload.incoming:
        destination.error = str(error)
    return destination


def info_of(plan: Plan) -> Info:
    return Info(
        model=plan.model.name,
        version=VERSION,
        max_context=plan.max_context,
        vocab_size=plan.model.vocab_size,
        device=plan.device,
        dtype=plan.replicas[0].dtype,
        has_chat_template=bool(plan.model.chat_template),
        takes_images=plan.model.HasField("vision") and not plan.model.vision.refusal,
        task=task_of(plan),
    )


def _worker(workload: Workload, config: WorkerConfig) -> Destination:
    destination = Destination(name=config.name, names=config.serves, url=config.url or "")
    destination.loads_on_demand = config.load == "demand"
    worker = workload.workers.named(config.name)
    if worker is None or worker.is_leaving:
        return destination
    destination.url = worker.spec.config.url or destination.url  # in a reload, the new worker runs before the switch
    destination.is_open = worker.ready and worker.is_routed and bool(worker.pid)
    destination.pid = worker.pid or 0
    if worker.error and not workload.incoming:
        destination.error = str(worker.error)
    elif worker.exited and config.load == "start":
        destination.error = "it has exited"
    return destination
