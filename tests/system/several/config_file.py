"""Writes a config with several models."""

import json

# A fault: whatever the machine has, it has room for only one model on demand beside the others.
ROOM_FOR_ONE = """
@around("launcher.preflight.main:_PreflightRun.run")
def shrink(run, self):
    result = run(self)
    claims = {"start": [], "demand": [0]}
    for model, planned in zip(self._config.models, result.models):
        claims[model.load] += [replica.claim_bytes for replica in planned.plan.replicas]
    result.capacity["cpu"] = sum(claims["start"]) + max(claims["demand"])
    return result
"""


def as_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, default=str)


class ConfigFile:
    def __init__(self, path):
        self.path = path

    def write(self, models, workers=(), preamble=""):
        """`models` are tables by their names."""
        tables = [("model", {"served_name": name, **table}) for name, table in models.items()]
        tables += [("worker", table) for table in workers]
        lines = [preamble]
        for kind, table in tables:
            lines += [f"[[{kind}]]", *(f"{key} = {as_toml(value)}" for key, value in table.items())]
        self.path.write_text("\n".join(lines))
        return self.path
