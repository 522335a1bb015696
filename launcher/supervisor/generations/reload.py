"""Takes the server from one deployment to the next, or back, without failing a request.

New replicas start beside the old ones where there is room. Where there is none, old ones make way one at a time,
and their requests move to the others. The last old replica first finishes its requests, while new ones wait.
"""

import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Literal

import structlog

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.generations.generation import Deployment
from launcher.supervisor.units.replica import Replica
from launcher.supervisor.units.services import Router
from launcher.supervisor.units.workers import Workers

# What the listening sockets and the log's writer were made with.
_FIXED = ("server.host", "server.http_port", "server.grpc_port", "server.max_request_bytes", "log.format")
_SWITCHES = {
    "server.tls_cert": "whether TLS is on",
    "model.id": "whether there is a model",
    "cluster.ray_address": "whether there is a cluster",
}


class Reload:
    def __init__(
        self,
        old: Deployment,
        load: Callable[[], Config],
        deploy: Callable[[Config], Deployment],
        router: Router,
        workers: Workers,
    ) -> None:
        self.old, self._deploy, self._router, self._workers = old, deploy, router, workers
        self.new: Deployment | None = None
        self.state: Literal["checking", "starting", "draining", "done", "failed"] = "checking"
        self.detail = ""
        self._loaded: Config | Exception | None = None
        self._has_made_way = False
        self._began = old.context.now
        threading.Thread(target=self._load, args=[load], daemon=True).start()  # a mount can hang

    @property
    def serving(self) -> Deployment:
        return self.new if self.new and self.state in ("draining", "done") else self.old

    @property
    def other(self) -> Deployment | None:
        """The one that is coming or going."""
        return {"checking": self.new, "starting": self.new, "draining": self.old}.get(self.state)

    @property
    def over(self) -> bool:
        return not self.other and self.state != "checking" and not any(each.held for each in self.serving.replicas)

    def poll(self) -> None:
        if self.state == "checking":
            self._check()
        elif self.state == "starting" and self.new:
            self._start(self.new)
        elif self.state == "draining" and self.new:
            self._drain(self.new)
        elif self.new:
            self._release(self.serving, self.old if self.serving is self.new else self.new)

    def fail(self, reason: object) -> None:
        self.state, self.detail = "failed", str(reason)
        structlog.get_logger().error("reload failed; the old config stays", reason=self.detail)
        if self.new:
            self.new.close()
        self._router.admit(self.old.number)

    def _load(self, load: Callable[[], Config]) -> None:
        try:
            self._loaded = load()
        except Exception as error:
            self._loaded = error

    def _check(self) -> None:
        if self.new and self.new.error:
            self.fail(self.new.error)
        elif self.new and self.new.checked:
            self.state = "starting"
            self._workers.forget_failed()
        elif self.new:
            return
        elif isinstance(self._loaded, Config) and not (refusal := _refusal(self.old.config, self._loaded)):
            self.new = self._deploy(self._loaded)
        elif self._loaded is not None:
            self.fail(self._loaded if isinstance(self._loaded, Exception) else refusal)
        elif self.old.context.now - self._began > self.old.config.supervisor.stall_timeout:
            self.fail("reading the config did not finish within supervisor.stall_timeout")

    def _start(self, new: Deployment) -> None:
        unchanged = self.old.workers  # how those fare is not this reload's doing
        if error := next(filter(None, (replica.error for replica in new.replicas)), self._workers.error(unchanged)):
            self.fail(error)
            return
        for replica in self.old.replicas:
            if replica.waits_for_room:  # it would take the room that another makes
                replica.hold()
        self._release(new, self.old)
        released = [replica for replica in new.replicas if not (replica.held or replica.waits_for_room)]
        is_routable = self._router.has_loaded(new.number) or not new.plan
        if not (
            all(replica.ready for replica in released) and is_routable and self._workers.settled(new.workers, unchanged)
        ):
            return
        if self._has_made_way and not released:  # that did not help, so no other must go
            if incident := next(filter(None, (replica.last_incident for replica in new.replicas)), None):
                self.fail(incident.summary)
            return
        waiting = next((replica for replica in new.replicas if replica.held), None)
        in_the_way = self._blockers(waiting, self.old) if waiting else []
        others_serve = any(replica.ready for replica in self.old.replicas if replica not in in_the_way)
        if not new.replicas or (
            released and (not waiting or 2 * len(released) >= len(new.replicas) or not others_serve)
        ):
            self.state, self.detail = "draining", "the old replicas are finishing their requests"
            self._router.admit(new.number)
            return
        if not others_serve:
            self.detail = "there is no room for old and new together, so new requests wait"
            self._router.admit(0)
        if others_serve or self._router.is_done_with(self.old.number):
            self._has_made_way |= bool(in_the_way)
            for replica in in_the_way:
                replica.hold()

    def _drain(self, new: Deployment) -> None:
        if self.old.error or self._router.is_done_with(self.old.number):
            self.old.close()
            self.state, self.detail = "done", ""
            structlog.get_logger().info("reloaded", generation=new.number)
        self._release(new, self.old)

    def _release(self, deployment: Deployment, rival: Deployment) -> None:
        for replica in deployment.replicas:
            if replica.held and not self._blockers(replica, rival):
                replica.resume()

    def _blockers(self, replica: Replica, rival: Deployment) -> list[Replica]:
        crowded = set(self.new.checked.crowded if self.new and self.new.checked else ())
        return [
            each
            for each in rival.replicas
            if crowded & set(replica.devices) & set(each.devices) and (not each.held or each.dying)
        ]


def _refusal(old: Config, new: Config) -> StartError | None:
    changed = [name for name in _FIXED if attrgetter(name)(old) != attrgetter(name)(new)]
    changed += [text for name, text in _SWITCHES.items() if bool(attrgetter(name)(old)) != bool(attrgetter(name)(new))]
    return StartError(f"only a restart can change {', '.join(changed)}") if changed else None
