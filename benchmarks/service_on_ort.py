"""examples/service on ONNX Runtime with its defaults, for `benchmarks.workers`. It has no swapping and no batching."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import onnxruntime
import prometheus_client  # noqa: F401, as the example has it too
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from examples.service.text import TextModel

os.environ["TOKENIZERS_PARALLELISM"] = "false"
models: dict[str, TextModel] = {}


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    """Each worker makes its own sessions, as their threads do not survive a fork."""
    for name in ("embedder", "reranker"):
        session = onnxruntime.InferenceSession(path := f"{os.environ['MODELS']}/{name}/1/model.onnx")
        models[name] = TextModel(session, [each.name for each in session.get_inputs()], path)
        models[name].run(["a first run, as Live makes one"])
    yield


async def embed(request: Request) -> JSONResponse:
    texts = (await request.json())["texts"]
    return JSONResponse({"embeddings": (await run_in_threadpool(models["embedder"].embed, texts)).tolist()})


async def rerank(request: Request) -> JSONResponse:
    body = await request.json()
    pairs = [(body["query"], text) for text in body["texts"]]
    return JSONResponse({"scores": (await run_in_threadpool(models["reranker"].rerank, pairs)).tolist()})


async def ready(request: Request) -> JSONResponse:
    return JSONResponse({"worker": os.getpid()})


routes = [Route("/embed", embed, methods=["POST"]), Route("/rerank", rerank, methods=["POST"]), Route("/ready", ready)]
app = Starlette(routes=routes, lifespan=lifespan)
