"""The routes for operators: liveness, health, status and metrics."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from launcher.records import as_dict
from launcher.router.api.protocol import HttpProtocol
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    @router.api_route("/livez", methods=["GET", "HEAD"])
    async def livez() -> Response:
        health = service.health
        if not health.has_supervisor:
            detail = f"the supervisor has not run for {health.supervisor_silence:.0f} s"
            return JSONResponse({"alive": False, "detail": detail}, 503)
        return JSONResponse({"alive": True})

    @router.api_route("/ping", methods=["GET", "HEAD", "POST"])  # SageMaker's
    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        status = service.health.status
        status_code = 200 if service.health.is_good else 503
        return JSONResponse({"state": status.state, "detail": status.detail}, status_code)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def root(request: Request) -> Response:
        """A browser is led to the status page. For any other client this is TGI's health check."""
        if "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(f"{service.config.server.root_path}/ui")
        return await health()

    @router.get("/status")
    async def status(memory: str = "false") -> Response:
        """Without the figures of memory, two answers differ only if something has happened."""
        health = service.health
        return JSONResponse(as_dict(health.measured_status if memory == "true" else health.status))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


PROTOCOL = HttpProtocol(_routes, paths_without_key=("/livez", "/health", "/ping", "/metrics"))
