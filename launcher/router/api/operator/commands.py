"""The routes that drain, resume and restart a replica, and that reload the config."""

from fastapi import APIRouter

from launcher.router.api.protocol import HttpProtocol
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    return APIRouter()


PROTOCOL = HttpProtocol(_routes, needs_admin=True)
