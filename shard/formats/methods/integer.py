"""The settings of AWQ and GPTQ, and of AutoRound, which writes their layouts."""

from collections.abc import Callable

from shard.checkpoint.config_json import ConfigJson
from shard.formats.awq import BITS, AwqFormat
from shard.formats.declared import DeclaredFormat
from shard.formats.gptq import VERSIONS, GptqFormat
from shard.formats.methods.module_lists import REGEX, ModuleList, Role, Rule
from shard.formats.methods.settings import read_bits, read_group, read_sections, unsupported

_USUAL_GROUP = 128
_FLOAT_BITS = 16
_GPTQ_BITS = (2, 3, 4, 8)  # writers do not agree on a layout for other widths


def awq(settings: ConfigJson) -> list[DeclaredFormat]:
    version = str(settings.get("version") or settings.get("checkpoint_format") or settings.get("format", "gemm"))
    if version.lower() != "gemm":
        raise unsupported(f"AWQ in its {version.lower()} layout")
    if settings.get("backend") == "llm-awq":
        raise unsupported("AWQ in llm-awq's layout")
    return [_awq_format(each) for each in _variants(settings.with_defaults({"bits": BITS}))]


def gptq(settings: ConfigJson) -> list[DeclaredFormat]:
    layout = str(settings.get("checkpoint_format") or settings.get("format", "gptq")).lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in VERSIONS:
        raise unsupported(f"GPTQ in the {layout} layout")
    if settings.get("pack_dtype", "int32") != "int32":
        raise unsupported(f"GPTQ packed into {settings.get('pack_dtype')}")
    return [_gptq_format(each, layout) for each in _variants(settings)]


def auto_round(settings: ConfigJson) -> list[DeclaredFormat]:
    data_type = settings.get("data_type", "int")
    packing = str(settings.get("packing_format") or settings.get("backend", "auto_round:auto_gptq"))
    if data_type == "int" and "awq" in packing:
        return [_awq_format(each) for each in _variants(settings)]
    if data_type == "int" and ("gptq" in packing or packing == "auto_round"):
        layout = "gptq_v2" if "gptqmodel" in packing or packing == "auto_round" else "gptq"
        return gptq(settings.with_defaults({"checkpoint_format": layout}))
    raise unsupported(f"AutoRound's {data_type} in the layout {packing}")


def integer_rules(read: Callable[[ConfigJson], list[DeclaredFormat]], settings: ConfigJson) -> list[Rule]:
    """`read` is one of the three methods above."""
    usual = ConfigJson({**settings.values, "dynamic": None, "extra_config": None})

    def format_with(override: ConfigJson) -> DeclaredFormat | None:
        return read(override.with_defaults(usual.values))[0] if override.count("bits", BITS) < _FLOAT_BITS else None

    rules = []
    for pattern, override in _overrides(settings, "dynamic"):  # GPTQModel's, where "-:" leaves modules out
        modules = ModuleList([REGEX + pattern.removeprefix("-:").removeprefix("+:")])
        rules.append(Rule(None if pattern.startswith("-:") else format_with(override), modules))
    by_format: dict[DeclaredFormat | None, list[str]] = {}
    for name, override in _overrides(settings, "extra_config"):  # AutoRound's
        is_regex = ".*" in name or "\\" in name
        by_format.setdefault(format_with(override), []).append(f"{REGEX}.*(?:{name})" if is_regex else name)
    rules += [Rule(weight_format, ModuleList(names)) for weight_format, names in by_format.items()]
    roles = (Role.IN_A_LAYER, Role.HEAD) if settings.get("lm_head") else (Role.IN_A_LAYER,)
    return [*rules, Rule(read(usual)[0], roles=roles)]


def _overrides(settings: ConfigJson, key: str) -> list[tuple[str, ConfigJson]]:
    overrides = settings.optional_section(key).values
    return [(name, ConfigJson(each if isinstance(each, dict) else {})) for name, each in overrides.items()]


def _variants(settings: ConfigJson) -> list[ConfigJson]:
    """The settings, and what they become for the modules that have their own. GPTQModel and AutoRound allow that."""
    overrides = [*read_sections(settings, "dynamic"), *read_sections(settings, "extra_config")]
    quantised = [each for each in overrides if each.count("bits", BITS) < _FLOAT_BITS]
    return [settings, *(each.with_defaults(settings.values) for each in quantised)]


def _awq_format(settings: ConfigJson) -> AwqFormat:
    read_bits(settings, "bits", "AWQ", [BITS])
    return AwqFormat(read_group(settings, "AWQ", _USUAL_GROUP))


def _gptq_format(settings: ConfigJson, layout: str) -> GptqFormat:
    bits = read_bits(settings, "bits", "GPTQ", _GPTQ_BITS)
    group = read_group(settings, "GPTQ", _USUAL_GROUP)
    needs_groups = bool(group) and settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    return GptqFormat(bits, group, VERSIONS[layout], settings.flag("sym", True), has_group_tensor=needs_groups)
