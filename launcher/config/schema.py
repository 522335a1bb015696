"""Every setting, with its type and default. docs/configuration.md says what each one means."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, JsonValue
from pydantic.fields import FieldInfo

from launcher.config.redaction import hide_secrets
from launcher.config.values import (
    Adapters,
    AnyCase,
    ApiKey,
    AutoAmount,
    AutoBytes,
    AutoCount,
    Command,
    Count,
    Fraction,
    Gpus,
    Hosts,
    KeyTables,
    Name,
    Names,
    NonNegative,
    Number,
    OneOrMoreTables,
    Origins,
    Pattern,
    Port,
    Priority,
    RootPath,
    SamplingTable,
    Seconds,
    StallSeconds,
    Table,
    Text,
    Url,
    Word,
    WorkerGpus,
)

Load = Annotated[Literal["start", "demand"], AnyCase]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class SamplingConfig(Section):
    """Defaults for the requests that do not set these."""

    from_model: bool = False  # the others go over those of generation_config.json
    temperature: Annotated[float, Field(ge=0, le=100), Number] | None = None
    top_p: Annotated[float, Field(ge=0, le=1), Number] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), Number] | None = None
    min_p: Annotated[float, Field(ge=0, le=1), Number] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), Number] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2), Number] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2), Number] | None = None


class ShardsConfig(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], AnyCase] = "auto"
    gpus: Gpus = "auto"
    tensor_parallel: AutoCount = "auto"
    replicas: AutoCount = "auto"
    backend: Annotated[
        Literal["auto", "flash", "triton", "sdpa", "cpu", "reference"],
        AnyCase,
        Field(validation_alias=AliasChoices("backend", "attention")),
    ] = "auto"
    cpu_isa: Annotated[
        Literal[
            "auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "neon_dot", "neon", "baseline"
        ],
        AnyCase,
    ] = "auto"
    speculate: AutoAmount = "auto"
    threads: AutoCount = "auto"
    cache_tokens: AutoCount = "auto"
    prefix_cache_tokens: AutoAmount = "auto"
    max_batch_size: AutoCount = "auto"
    max_step_tokens: AutoCount = "auto"
    gpu_memory_fraction: Fraction = 0.92
    cuda_graphs: bool = True

    @property
    def attention(self) -> str:
        """The first release's name for `backend`."""
        return self.backend


class ModelConfig(Section):
    id: Text | None = None  # Only a server of workers has none.
    revision: Text | None = None
    served_name: Text | None = None
    task: Annotated[Literal["auto", "generate", "embed", "rerank"], AnyCase] = "auto"
    chat_template: Text | None = None
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], AnyCase] = "auto"
    max_context: AutoCount = "auto"
    quantize: Annotated[Literal["none", "int8", "int4"], AnyCase] = "none"
    aliases: Names = ()
    sampling: Annotated[SamplingConfig | None, SamplingTable] = None
    template_kwargs: Annotated[dict[str, JsonValue], Table] = {}
    reasoning: Annotated[Literal["inline", "separate"], AnyCase] = "inline"
    adapters: Adapters = {}
    load: Load = "start"
    idle_timeout: StallSeconds | None = None
    shards: ShardsConfig | None = None  # Once loaded, it also has all that it does not set itself from [shards].

    @property
    def name(self) -> str:
        return self.served_name or self.id or ""

    @property
    def names(self) -> list[str]:
        """All that a request may call it, but for its adapters."""
        return list(dict.fromkeys([self.name, *self.aliases]))


class ServerConfig(Section):
    host: Text = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port | None = None
    api_key: Annotated[ApiKey | None, Field(repr=False)] = None
    api_key_file: Text | None = None
    tls_cert: Text | None = None
    tls_key: Text | None = None
    max_queue: Count = 1024
    max_connections: Count = 16384
    client_timeout: StallSeconds = 60
    max_request_bytes: Count = 16 << 20
    max_request_memory: AutoBytes = "auto"
    max_input_tokens: AutoCount = "auto"
    max_stop_sequences: Annotated[NonNegative, Field(le=256)] = 32
    max_images: NonNegative = 8
    max_image_bytes: Count = 10 << 20
    max_image_pixels: Annotated[Count, Field(le=2**27)] = 64_000_000
    max_image_queue_bytes: Count = 1 << 30
    image_hosts: Hosts = ()
    cors_origins: Origins = ()
    root_path: RootPath = ""


class SupervisorConfig(Section):
    stall_timeout: StallSeconds = 30
    startup_stall_timeout: StallSeconds = 120
    max_restarts: NonNegative = 5
    recovery_timeout: Seconds = 600
    drain_delay: Seconds = 0
    drain_timeout: Seconds = 60
    spares: NonNegative = 1
    state_dir: Text | None = None


class LogConfig(Section):
    format: Annotated[Literal["auto", "console", "json"], AnyCase] = "auto"
    level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    otlp_endpoint: Url | None = None


class ClusterConfig(Section):
    ray_address: Text | None = None  # It is set whenever the table is there.
    node_timeout: Annotated[StallSeconds, Field(ge=2, le=3600)] = 10


class WorkerConfig(Section):
    name: Name
    command: Command
    gpus: WorkerGpus | None = None
    env: Annotated[dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Word], Field(repr=False)] = {}
    cwd: Text = "."
    restart: Annotated[Literal["on-failure", "always"], AnyCase] = "on-failure"
    ready_log: Pattern | None = None
    ready_url: Url | None = None
    url: Url | None = None
    serves: Names = ()
    load: Load = "start"
    idle_timeout: StallSeconds | None = None


class KeyConfig(Section):
    name: Name
    key: Annotated[ApiKey | None, Field(repr=False)] = None  # Once loaded, it is set even if `key_file` gave it.
    key_file: Text | None = None
    models: Names | None = None
    priority: Priority = 0
    max_requests: Count | None = None
    admin: bool = False


class Config(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    models: Annotated[
        tuple[ModelConfig, ...], OneOrMoreTables, Field(validation_alias="model", serialization_alias="model")
    ] = ()
    shards: ShardsConfig = ShardsConfig()
    server: ServerConfig = ServerConfig()
    supervisor: SupervisorConfig = SupervisorConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()
    worker: tuple[WorkerConfig, ...] = ()
    key: Annotated[tuple[KeyConfig, ...], KeyTables] = ()

    @property
    def model(self) -> ModelConfig:
        """The first, which is the only one in what `only` gives."""
        return self.models[0] if self.models else ModelConfig()

    @property
    def routed_workers(self) -> list[WorkerConfig]:
        return [worker for worker in self.worker if worker.serves]

    @property
    def serves_several(self) -> bool:
        """Whether something would be left to serve without one of its models."""
        return len(self.models) + len(self.routed_workers) > 1

    @property
    def is_plain(self) -> bool:
        """Whether all requests are for one model that is always loaded, if there are any requests."""
        return not self.serves_several and not self.routed_workers and self.model.load == "start"

    @property
    def has_local_shards(self) -> bool:
        return bool(self.models) and not self.cluster.ray_address

    @property
    def has_keys(self) -> bool:
        return bool(self.server.api_key or self.key)

    def without_keys(self) -> "Config":
        """For every child but the router."""
        return self.model_copy(update={"server": self.server.model_copy(update={"api_key": None}), "key": ()})

    def without_secrets(self) -> dict[str, Any]:
        """All settings as JSON values, fit for a bug report."""
        return hide_secrets(self.model_dump(mode="json"))

    def only(self, model: ModelConfig) -> "Config":
        """The config as one model sees it: with no other model, and with its own shard settings."""
        alone = model.model_copy(update={"shards": None})
        return self.model_copy(update={"models": (alone,), "shards": model.shards or self.shards})


SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "shards": ShardsConfig,
    "server": ServerConfig,
    "supervisor": SupervisorConfig,
    "log": LogConfig,
    "cluster": ClusterConfig,
    "worker": WorkerConfig,
    "key": KeyConfig,
}
FILE_ONLY_SECTIONS = ("worker", "key")  # A flag or a variable could not say which of their tables it means.


def _accepted_names(key: str, field: FieldInfo) -> list[str]:
    if isinstance(field.validation_alias, AliasChoices):
        return [str(name) for name in field.validation_alias.choices]
    return [key]


def _keys(table: type[Section]) -> list[str]:
    keys = []
    for key, field in table.model_fields.items():
        keys += _accepted_names(key, field)
    return keys


def _old_names() -> dict[tuple[str, str], str]:
    old_names = {}
    for section, table in SECTIONS.items():
        for key, field in table.model_fields.items():
            for name in _accepted_names(key, field):
                if name != key:
                    old_names[section, name] = key
    return old_names


KEYS = {section: _keys(table) for section, table in SECTIONS.items()}
"""Every key that a user may write in each section, old names included."""

OLD_NAMES = _old_names()
"""Maps a section and the name under which a key was released to the name that the key has in the schema."""
