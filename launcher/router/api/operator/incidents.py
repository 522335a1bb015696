"""The route for the history of incidents."""

from fastapi import APIRouter

from launcher.router.api.protocol import HttpProtocol
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    return APIRouter()


PROTOCOL = HttpProtocol(_routes)
