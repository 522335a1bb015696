"""Several imagined models on an imagined machine, and the promises that every placement must keep."""

from collections import Counter
from functools import cache
from pathlib import Path

from launcher.config import Config
from launcher.host.hardware import Hardware
from launcher.preflight.plan.make import begin_plan
from launcher.preflight.plan.placement.place import place_models
from launcher.preflight.plan.placement.running import Running
from shard.architecture.catalog import Catalog
from shard.architecture.families import read_spec
from shard.checkpoint.stored import StoredTensor
from shard_proto.v1.control_pb2 import PlannedModel, PreflightResult
from tests.support.hardware import GIB, ISAS, LLAMA_1B, LLAMA_8B, LLAMA_70B, shape, tensor_shapes

SHAPES = {
    "embedder": shape("llama", 384, 1536, 6, 12, 12, 30522, 512),
    "long embedder": shape("llama", 1024, 3072, 28, 16, 8, 151669, 32768),
    "small": shape("llama", 576, 1536, 30, 9, 3, 49152, 8192),
    "1B": LLAMA_1B,
    "3B": shape("llama", 3072, 8192, 28, 24, 8, 128256, 131072, tie_word_embeddings=True),
    "8B": LLAMA_8B,
    "70B": LLAMA_70B,
}
HOST = {"cpu_cores": 32, "cpu_builds": ISAS[-1:], "host_memory": 64 * GIB, "host_memory_available": 64 * GIB}


@cache
def _catalog(kind):
    tensors = {
        name: StoredTensor(Path(), "bfloat16", size, (size[-1], 1)[-len(size) :], 0)
        for name, size in tensor_shapes(SHAPES[kind]).items()
    }
    return Catalog(read_spec(SHAPES[kind]), tensors)


def model(name, kind, load="start", adapter_bytes=0, settings=None, **shards):
    """A [[model]] table. An adapter's size stands in for its path."""
    adapters = {f"{name}-lora": str(adapter_bytes)} if adapter_bytes else {}
    if kind == "embedder":
        shards = {"cache_tokens": 2048, **shards}
    return {"id": kind, "served_name": name, "load": load, "adapters": adapters, "shards": shards, **(settings or {})}


class Placed:
    def __init__(self, models, machine, shards=None, running=None):
        tables = [table | {"shards": (shards or {}) | table["shards"]} for table in models]
        self.config = Config.model_validate({"model": tables, "shards": shards or {}})
        self.machine = machine
        self.hardware = Hardware(**HOST | machine)
        builders = {each.name: self._begin(each) for each in self.config.models}
        placement = place_models(self.config, self.hardware, builders, running or Running())
        self.plans = placement.plans
        self.capacity = placement.capacity
        self.crowded = placement.crowded
        self.problems = {name: error.problems[0] for name, error in placement.errors.items()}
        assert sorted([*self.plans, *self.problems]) == sorted(builders)
        if self.capacity:
            self._assert_promises()

    def reload(self, models, loaded=None):
        """`loaded` are all the running models, unless it is given."""
        planned = [PlannedModel(name=name, plan=plan) for name, plan in self.plans.items()]
        result = PreflightResult(models=planned, capacity=self.capacity)
        running = Running(self.config, result, list(self.plans) if loaded is None else loaded, self.hardware)
        return Placed(models, self.machine, self.config.shards.model_dump(exclude_defaults=True), running)

    def gpus(self):
        """By model, each replica's GPUs by their numbers."""
        return {
            name: [[int(uuid.removeprefix("GPU-")) for uuid in replica.devices] for replica in plan.replicas]
            for name, plan in self.plans.items()
            if plan.device == "cuda"
        }

    def claims(self, device):
        return +Counter(
            {
                name: sum(replica.claim_bytes * list(replica.devices).count(device) for replica in plan.replicas)
                for name, plan in self.plans.items()
            }
        )

    def fit_together(self, *names):
        return all(sum(self.claims(each)[name] for name in names) <= room for each, room in self.capacity.items())

    def _begin(self, table):
        builder = begin_plan(self.config.only(table), self.hardware, _catalog(table.id))
        builder.plan.model.config_json = table.id
        if "embedder" in table.id:
            builder.plan.model.pooling.task = "embed"
        for name, size in table.adapters.items():
            builder.plan.model.requests.adapters.add(name=name, size=int(size))
        return builder

    def _assert_promises(self):
        always = [each.name for each in self.config.models if each.load == "start"]
        for name in self.plans:
            assert self.fit_together(*{name, *always})
        for gpu in self.hardware.gpus:
            assert self.capacity.get(gpu.uuid, 0) <= gpu.free
        assert self.capacity.get("cpu", 0) < self.hardware.usable_memory
        for plan in self.plans.values():
            for replica in plan.replicas:
                assert set(replica.devices) <= set(self.capacity)
                assert replica.claim_bytes > replica.cache_bytes
                assert replica.cache_tokens >= plan.max_context >= 512
                assert not any(self.claims(uuid) for uuid in replica.standby)
                if plan.device == "cuda":
                    assert replica.claim_bytes > replica.weight_bytes + replica.cache_bytes + GIB // 2
                    assert replica.shared or all(len(self.claims(uuid)) == 1 for uuid in replica.devices)
